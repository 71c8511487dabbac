//! Opening, querying and closing an IA.

use crate::abi::Handle;
use crate::abi::constants::*;
use crate::abi::structs::{IaAttr, ProviderAttr};
use crate::argument::{Out, Text};
use crate::attributes;
use crate::error::{Code, Result};
use crate::ia::Ia;
use crate::state::events::Evd;

pub fn open(name: Text, qlen: i32, async_evd: Out<Handle>, out: Out<Handle>) -> Result {
    out.require(4)?;
    // Anything else says that the consumer has its own, or will create one.
    let wanted = async_evd.as_input().get(3)? == Handle::NULL;
    let evd = wanted.then(|| Evd::new(qlen.max(1), EVD_ASYNC_FLAG)).transpose()?;
    let ia = Ia::open(name.get().ok_or(Code::argument(1))?)?;
    if let Some(evd) = evd {
        let mut state = ia.lock();
        state.events.async_evd = state.events.evds.insert(evd)?;
        async_evd.set(state.events.async_evd);
    }
    out.put(4, ia.handle())
}

pub fn query(
    handle: Handle,
    async_evd: Out<Handle>,
    _ia_mask: u64,
    ia_attr: Out<IaAttr>,
    _provider_mask: u64,
    provider_attr: Out<ProviderAttr>,
) -> Result {
    let ia = Ia::named_by(handle)?;
    async_evd.set(ia.lock().events.async_evd);
    ia_attr.set(attributes::of_ia(ia.client.info(), &ia.address));
    provider_attr.set(attributes::of_provider(&ia.provider.info, ia.dialect, &ia.named));
    Ok(())
}

pub fn close(handle: Handle, flags: u32) -> Result {
    let ia = Ia::named_by(handle)?;
    match flags {
        CLOSE_GRACEFUL_FLAG | CLOSE_ABRUPT_FLAG => ia.close(flags == CLOSE_GRACEFUL_FLAG),
        _ => Err(Code::argument(2)),
    }
}

pub fn ha_related(_: Handle, _name: Text, answer: Out<u32>) -> Result {
    answer.put(3, 0)
}
