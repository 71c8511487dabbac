//! A status in the text format of Prometheus. Anyone may scrape it, so it names no client or user.

use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::metrics::info::Info;
use prometheus_client::registry::Registry;

use super::{Counter, Status};

/// For the HTTP answer.
pub const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

type Labelled = Family<Vec<(&'static str, String)>, Gauge>;

/// The encoder takes label values as they are.
fn label(text: &str) -> String {
    text.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n")
}

/// The body of a scrape.
pub fn render(status: &Status, counters: &[Counter]) -> String {
    let mut registry = Registry::with_prefix("mpxyd");
    let build = [("version", label(&status.version)), ("fabric", label(&status.fabric))];
    registry.register("build", "The running version and its fabric", Info::new(build));

    let sum = |part: fn(&super::ClientStatus) -> u64| status.clients.iter().map(part).sum();
    let gauges: [Counter; 8] = [
        ("uptime_seconds", "Time since the start", status.uptime_ms / 1000),
        ("draining", "1 while new clients are refused", (status.state != "running").into()),
        ("workers", "Worker threads", status.workers.into()),
        ("clients", "Attached clients", status.clients.len() as u64),
        ("connections", "Connections in any state", status.connections.len() as u64),
        ("shared_bytes", "Registered shared memory", sum(|client| client.shared_bytes)),
        ("staging_bytes", "Staging in use", sum(|client| client.staging_bytes)),
        ("pending_requests", "Outstanding work", sum(|client| client.pending_requests.into())),
    ];
    for (name, help, value) in gauges {
        registry.register(name, help, ConstGauge::new(i64::try_from(value).unwrap_or(i64::MAX)));
    }
    let ports = Labelled::default();
    for port in &status.ports {
        let labels = vec![("device", label(&port.device)), ("port", port.number.to_string())];
        ports.get_or_create(&labels).set(port.active.into());
    }
    registry.register("port_active", "1 while the port's link is up", ports);
    for (name, help, value) in counters {
        registry.register(*name, *help, ConstCounter::new(*value));
    }
    let mut text = String::new();
    // Writing to a string cannot fail.
    let _ = encode(&mut text, &registry);
    text
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::status::PortStatus;

    #[test]
    fn a_device_name_cannot_forge_a_sample() {
        let port = PortStatus { device: "a\"} 1\nb\\".into(), number: 1, ..Default::default() };
        let text = render(&Status { ports: vec![port], ..Status::default() }, &[("n", "N", 7)]);
        assert!(text.contains(r#"mpxyd_port_active{device="a\"} 1\nb\\",port="1"} 0"#), "{text}");
        assert!(text.contains("\nmpxyd_n_total 7\n"), "{text}");
    }
}
