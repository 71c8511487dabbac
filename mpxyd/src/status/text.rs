//! A status as tables for people.

use std::collections::HashMap;
use std::fmt::Write;
use std::time::Duration;

use indicatif::{HumanBytes, HumanDuration};

use super::Status;
use crate::config::DEFAULT_TENANT;

/// Outside text, made safe for a terminal.
fn escaped(text: &str) -> String {
    if text.is_empty() { "-".into() } else { text.escape_debug().to_string() }
}

/// Appends aligned columns, unless there are no rows.
fn table<const N: usize>(
    out: &mut String,
    heading: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) {
    let rows: Vec<_> = [heading.map(String::from)].into_iter().chain(rows).collect();
    if rows.len() == 1 {
        return;
    }
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
    let widths: [usize; N] = std::array::from_fn(|column| width(column).unwrap_or(0));
    out.push('\n');
    for row in &rows {
        for (cell, width) in row.iter().zip(widths) {
            let _ = write!(out, "{cell:width$}  ");
        }
        out.truncate(out.trim_end_matches(' ').len());
        out.push('\n');
    }
}

/// Turns totals into rates, given an earlier look at the same daemon.
#[derive(Clone, Copy)]
struct Meter(Option<Duration>);

impl Meter {
    fn rate(self, now: u64, before: u64) -> Option<u64> {
        Some((now.saturating_sub(before) as f64 / self.0?.as_secs_f64()) as u64)
    }

    fn bytes(self, now: u64, before: u64) -> String {
        match self.rate(now, before) {
            Some(rate) => format!("{} ({}/s)", HumanBytes(now), HumanBytes(rate)),
            None => HumanBytes(now).to_string(),
        }
    }
}

/// The text of `mpxyd status`; with an `earlier` status, also the rates since then.
pub fn render(status: &Status, earlier: Option<&Status>) -> String {
    let nothing = Status::default();
    let earlier = earlier.filter(|e| e.pid == status.pid && e.uptime_ms < status.uptime_ms);
    let meter = Meter(earlier.map(|e| Duration::from_millis(status.uptime_ms - e.uptime_ms)));
    let earlier = earlier.unwrap_or(&nothing);

    let Status { version, pid, state, fabric, listen, workers, .. } = status;
    let uptime = HumanDuration(Duration::from_millis(status.uptime_ms));
    let mut out = format!(
        "mpxyd {version}, pid {pid}, up {uptime}, {state}\n\
         fabric {fabric}, listen {listen}, workers {workers}\n\
         clients {}, connections {}\n",
        status.clients.len(),
        status.connections.len()
    );
    if status.hidden_clients > 0 {
        let _ = writeln!(out, "clients of other users, not shown: {}", status.hidden_clients);
    }
    ports(&mut out, status);
    tenants(&mut out, status);
    clients(&mut out, status, earlier, meter);
    connections(&mut out, status, earlier, meter);
    let counters = status.counters.iter().filter(|(_, value)| **value > 0).map(|(name, value)| {
        let before = earlier.counters.get(name).copied().unwrap_or(0);
        let rate = meter.rate(*value, before).map(|rate| format!(" ({rate}/s)"));
        [escaped(name), format!("{value}{}", rate.unwrap_or_default())]
    });
    let resources =
        status.resources.iter().filter(|(_, usage)| usage.held > 0).map(|(name, usage)| {
            let show = |n: u64| {
                if name.ends_with("bytes") { HumanBytes(n).to_string() } else { n.to_string() }
            };
            [escaped(name), show(usage.held), usage.limit.map_or("-".into(), show)]
        });
    table(&mut out, ["RESOURCE", "HELD", "LIMIT"], resources);
    table(&mut out, ["COUNTER", "TOTAL"], counters);
    out
}

fn ports(out: &mut String, status: &Status) {
    let rows = status.ports.iter().map(|port| {
        [
            format!("{}:{}", escaped(&port.device), port.number),
            escaped(&port.link_layer),
            if port.active { "active" } else { "down" }.into(),
            port.lid.to_string(),
            escaped(&port.gid),
            escaped(&port.mcm_address),
        ]
    });
    table(out, ["PORT", "LINK", "STATE", "LID", "GID", "ADDRESS"], rows);
}

fn tenants(out: &mut String, status: &Status) {
    if status.tenants.iter().all(|tenant| tenant.name == DEFAULT_TENANT) {
        return;
    }
    let rows = status.tenants.iter().map(|tenant| {
        let bytes = |name| HumanBytes(tenant.counters.get(name).copied().unwrap_or(0)).to_string();
        let (name, socket) = (escaped(&tenant.name), escaped(&tenant.socket));
        [name, tenant.clients.to_string(), bytes("bytes_in"), bytes("bytes_out"), socket]
    });
    table(out, ["TENANT", "CLIENTS", "IN", "OUT", "SOCKET"], rows);
}

fn clients(out: &mut String, status: &Status, earlier: &Status, meter: Meter) {
    let before: HashMap<_, _> =
        earlier.clients.iter().map(|c| (c.id, (c.bytes_in, c.bytes_out))).collect();
    let rows = status.clients.iter().map(|client| {
        let before = before.get(&client.id).copied().unwrap_or_default();
        let user = if client.user.is_empty() { &client.uid.to_string() } else { &client.user };
        let services: Vec<_> = client.listening.iter().map(u16::to_string).collect();
        [
            client.id.to_string(),
            escaped(&client.tenant),
            escaped(user),
            client.pid.to_string(),
            escaped(&client.name),
            escaped(&client.link),
            client.queue_pairs.to_string(),
            HumanBytes(client.shared_bytes).to_string(),
            meter.bytes(client.bytes_in, before.0),
            meter.bytes(client.bytes_out, before.1),
            escaped(&services.join(",")),
        ]
    });
    let heading = [
        "CLIENT", "TENANT", "USER", "PID", "NAME", "LINK", "QPS", "SHARED", "IN", "OUT", "LISTENS",
    ];
    table(out, heading, rows);
}

fn connections(out: &mut String, status: &Status, earlier: &Status, meter: Meter) {
    let before: HashMap<_, _> =
        earlier.connections.iter().map(|c| ((c.client, c.qp), (c.bytes_in, c.bytes_out))).collect();
    let rows = status.connections.iter().map(|c| {
        let before = before.get(&(c.client, c.qp)).copied().unwrap_or_default();
        [
            c.client.to_string(),
            c.qp.to_string(),
            escaped(&c.peer),
            escaped(c.peer_user.as_deref().unwrap_or("")),
            escaped(&c.dialect),
            escaped(&c.state),
            format!("{}/{}", escaped(&c.path_in), escaped(&c.path_out)),
            meter.bytes(c.bytes_in, before.0),
            meter.bytes(c.bytes_out, before.1),
            c.rtt_us.map_or("-".into(), |us| format!("{:.1?}", Duration::from_micros(us.into()))),
            c.retransmissions.map_or("-".into(), |count| count.to_string()),
            c.stalls.to_string(),
            match c.stalled_ms {
                0 => "-".into(),
                ms => format!("{:.1?}", Duration::from_millis(ms)),
            },
            escaped(&c.stall_reason),
        ]
    });
    let heading = [
        "CLIENT",
        "QP",
        "PEER",
        "USER",
        "CM",
        "STATE",
        "PATH IN/OUT",
        "IN",
        "OUT",
        "RTT",
        "RETRANS",
        "STALLS",
        "STUCK FOR",
        "REASON",
    ];
    table(out, heading, rows);
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::status::ClientStatus;

    fn with_client(uptime_ms: u64, bytes_in: u64) -> Status {
        let client = ClientStatus { name: "a\x1b[2J\nb".into(), bytes_in, ..Default::default() };
        Status { uptime_ms, clients: vec![client], ..Status::default() }
    }

    #[test]
    fn a_name_cannot_drive_the_terminal() {
        assert!(render(&with_client(0, 0), None).contains(r"a\u{1b}[2J\nb"));
    }

    #[test]
    fn rates_are_per_second_of_the_daemons_clock() {
        let text = render(&with_client(3000, 5 << 20), Some(&with_client(1000, 1 << 20)));
        assert!(text.contains("5.00 MiB (2.00 MiB/s)"), "{text}");
    }
}
