//! A client's queue pairs and connection ids, which share one space of handles.

use std::collections::VecDeque;

use mcm_proto::{DisconnectReason, PortId};
use mix_proto::model::Error;
use saved_state as saved;

use super::reliable::Reliable;
use crate::budget::{Receipt, Resource};
use crate::cm::BareId;
use crate::context::Context;
use crate::domain::Domains;
use crate::env::Platform;
use crate::qp::{QpConfig, QueuePair};
use crate::receive_queue::ReceiveQueue;
use crate::send_queue::SendQueue;
use crate::table::{Table, unknown_handle};

/// What a datagram queue pair or a bare id holds, here and in the connection service.
const SMALL_FOOTPRINT: u64 = 2048;

pub enum Endpoint<P: Platform> {
    Reliable(Box<Reliable<P>>),
    Datagram { number: u32, _memory: Receipt },
    Id { id: BareId, _memory: Receipt },
}

pub struct Endpoints<P: Platform> {
    pub table: Table<Endpoint<P>>,
    /// The reliable ones that have something to do.
    scheduled: VecDeque<u32>,
}

impl<P: Platform> Default for Endpoints<P> {
    fn default() -> Self {
        Self { table: Table::default(), scheduled: VecDeque::new() }
    }
}

impl<P: Platform> Endpoints<P> {
    /// Checks the limits, and returns the next handle and a receipt for `bytes`.
    fn admit(&self, cx: &Context<P>, bytes: u64) -> Result<(u32, Receipt), Error> {
        let identity = &cx.client.identity;
        self.table.check_room(identity.limits.qps_per_client, "queue pairs")?;
        Ok((self.table.next_handle(), identity.budget.take(Resource::Memory, bytes)?))
    }

    /// Returns the handle, which replaces that of `config`, and the number.
    pub fn create_reliable(
        &mut self,
        cx: &mut Context<P>,
        config: QpConfig,
        (send_depth, receive_depth): (u32, u32),
        srq: Option<u32>,
    ) -> Result<(u32, u32), Error> {
        let (handle, memory) = self.admit(cx, QueuePair::<P::Memory>::FOOTPRINT)?;
        let number = cx.env.numbers.assign(cx.object(handle))?;
        let (sends, receives) =
            (SendQueue::new(handle, send_depth), ReceiveQueue::new(handle, receive_depth, srq));
        let qp = QueuePair::new(QpConfig { handle, ..config }, number, sends, receives, memory);
        Ok((self.table.insert(|_| Endpoint::Reliable(Box::new(Reliable::new(qp)))), number))
    }

    /// Returns the handle and the number.
    pub fn create_datagram(&mut self, cx: &mut Context<P>) -> Result<(u32, u32), Error> {
        let (handle, _memory) = self.admit(cx, SMALL_FOOTPRINT)?;
        let number = cx.env.numbers.assign(cx.object(handle))?;
        Ok((self.table.insert(|_| Endpoint::Datagram { number, _memory }), number))
    }

    pub fn create_id(&mut self, cx: &Context<P>, port: PortId) -> Result<u32, Error> {
        let (handle, _memory) = self.admit(cx, SMALL_FOOTPRINT)?;
        Ok(self.table.insert(|_| Endpoint::Id { id: BareId::new(handle, port), _memory }))
    }

    /// Gives an endpoint, and has a reliable one driven in this turn.
    #[inline]
    pub fn touch(&mut self, handle: u32) -> Option<&mut Endpoint<P>> {
        let endpoint = self.table.get_mut(handle)?;
        if let Endpoint::Reliable(reliable) = endpoint
            && !std::mem::replace(&mut reliable.scheduled, true)
        {
            self.scheduled.push_back(handle);
        }
        Some(endpoint)
    }

    /// The same for a handle that a request names.
    pub fn named(&mut self, handle: u32) -> Result<&mut Endpoint<P>, Error> {
        self.touch(handle).ok_or_else(|| unknown_handle("queue pair", handle))
    }

    #[inline]
    pub fn touch_reliable(&mut self, handle: u32) -> Option<&mut Reliable<P>> {
        if let Endpoint::Reliable(reliable) = self.touch(handle)? { Some(reliable) } else { None }
    }

    #[inline]
    pub fn reliable(&self, handle: u32) -> Option<&Reliable<P>> {
        if let Endpoint::Reliable(reliable) = self.table.get(handle)? {
            Some(reliable)
        } else {
            None
        }
    }

    pub fn datagram_number(&self, handle: u32) -> Option<u32> {
        if let Endpoint::Datagram { number, .. } = self.table.get(handle)? {
            Some(*number)
        } else {
            None
        }
    }

    pub fn is_idle(&self) -> bool {
        self.scheduled.is_empty()
    }

    /// Has all of them driven in this turn.
    pub fn touch_all(&mut self) {
        for handle in self.table.handles() {
            self.touch(handle);
        }
    }

    pub fn reliables(&self) -> impl Iterator<Item = &Reliable<P>> {
        self.table.values().filter_map(|endpoint| {
            if let Endpoint::Reliable(reliable) = endpoint { Some(&**reliable) } else { None }
        })
    }

    pub fn save(&self, cx: &Context<P>) -> saved::Table<saved::Endpoint> {
        self.table.save(|endpoint| match endpoint {
            Endpoint::Reliable(reliable) => saved::Endpoint::Reliable(reliable.save(cx).into()),
            Endpoint::Datagram { number, .. } => saved::Endpoint::Datagram { number: *number },
            Endpoint::Id { id, .. } => id.save(),
        })
    }

    pub fn restore(
        cx: &mut Context<P>,
        domains: &Domains,
        saved: saved::Table<saved::Endpoint>,
    ) -> Result<Self, Error> {
        let small =
            |cx: &Context<P>| cx.client.identity.budget.take(Resource::Memory, SMALL_FOOTPRINT);
        let table = Table::restore(saved, |handle, saved| {
            Ok(match saved {
                saved::Endpoint::Reliable(saved) => {
                    Endpoint::Reliable(Reliable::restore(cx, handle, domains, *saved)?.into())
                }
                saved::Endpoint::Datagram { number } => {
                    cx.env.numbers.reassign(number, cx.object(handle));
                    Endpoint::Datagram { number, _memory: small(cx)? }
                }
                saved::Endpoint::Id { port, connection } => Endpoint::Id {
                    id: BareId::restore(cx, handle, port, connection),
                    _memory: small(cx)?,
                },
            })
        })?;
        Ok(Self { table, scheduled: VecDeque::new() })
    }

    /// Drives those that have something to do, and returns whether there were any.
    #[inline]
    pub fn drive(&mut self, cx: &mut Context<P>) -> bool {
        let mut any = false;
        loop {
            while let Some(handle) = cx.client.srqs.due.pop() {
                self.touch(handle);
            }
            let Some(handle) = self.scheduled.pop_front() else { return any };
            if let Some(Endpoint::Reliable(reliable)) = self.table.get_mut(handle) {
                reliable.scheduled = false;
                reliable.drive(cx);
            }
            any = true;
        }
    }
}

impl<P: Platform> Endpoint<P> {
    /// Ends its connection, if it has one.
    pub fn disconnect(&mut self, cx: &mut Context<P>, reason: DisconnectReason) {
        match self {
            Self::Reliable(reliable) => reliable.disconnect(cx, reason),
            Self::Id { id, .. } => id.disconnect(cx, reason),
            Self::Datagram { .. } => {}
        }
    }

    /// Frees everything at once.
    pub fn destroy(self, cx: &mut Context<P>, reason: DisconnectReason) {
        match self {
            Self::Reliable(reliable) => reliable.destroy(cx, reason),
            Self::Id { mut id, .. } => id.release(cx, reason),
            Self::Datagram { number, .. } => cx.env.numbers.free(number),
        }
    }
}
