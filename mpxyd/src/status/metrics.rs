//! A status in the text format of Prometheus. Anyone may scrape it, so it names no client or user.

use std::collections::HashMap;
use std::time::Duration;

use prometheus_client::encoding::text::encode;
use prometheus_client::encoding::{EncodeMetric, MetricEncoder, NoLabelSet};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::counter::{ConstCounter, Counter as Total};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::metrics::info::Info;
use prometheus_client::registry::Registry;

use proxy_core::status::{Counters, Histogram};

use super::{ClientStatus, Counter, Overview, Status};

/// For the HTTP answer.
pub const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

type Labelled<M = Gauge> = Family<Vec<(&'static str, String)>, M>;

/// The encoder takes label values as they are.
fn label(text: &str) -> String {
    text.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n")
}

fn signed(value: u64) -> i64 {
    i64::try_from(value).unwrap_or(i64::MAX)
}

/// Each tenant's name and histogram. The library's own type can only count samples itself.
#[derive(Debug)]
struct Latencies(Vec<(String, Histogram)>);

fn encode_histogram(mut encoder: MetricEncoder, histogram: &Histogram) -> std::fmt::Result {
    // The encoder takes the largest number for no bound.
    let seconds =
        |bound: Option<Duration>| bound.map_or(f64::MAX, |bound| bound.as_micros() as f64 / 1e6);
    let buckets: Vec<_> = histogram.buckets().map(|(bound, n)| (seconds(bound), n)).collect();
    let count = buckets.iter().map(|(_, count)| count).sum();
    encoder.encode_histogram::<NoLabelSet>(histogram.sum().as_secs_f64(), count, &buckets, None)
}

impl EncodeMetric for Latencies {
    fn encode(&self, mut encoder: MetricEncoder) -> std::fmt::Result {
        if let [(_, only)] = &self.0[..] {
            return encode_histogram(encoder, only);
        }
        for (tenant, histogram) in &self.0 {
            encode_histogram(encoder.encode_family(&[("tenant", label(tenant))])?, histogram)?;
        }
        Ok(())
    }

    fn metric_type(&self) -> MetricType {
        MetricType::Histogram
    }
}

/// Registers what belongs to clients. It has a `tenant` label where the settings name any tenant.
fn register_by_tenant(registry: &mut Registry, status: &Status) {
    let labelled = status.tenants.len() > 1;
    let labels = |tenant: &str| vec![("tenant", label(tenant))];
    let mut connections = HashMap::<u64, u64>::new();
    status.connections.iter().for_each(|one| *connections.entry(one.client).or_default() += 1);
    let connections_of = |client: &ClientStatus| connections.get(&client.id).copied().unwrap_or(0);
    type Part<'a> = &'a dyn Fn(&ClientStatus) -> u64;
    let gauges: [(_, _, Part<'_>); 5] = [
        ("clients", "Attached clients", &|_| 1),
        ("connections", "Connections in any state", &connections_of),
        ("shared_bytes", "Registered shared memory", &|client| client.shared_bytes),
        ("staging_bytes", "Staging in use", &|client| client.staging_bytes),
        ("pending_requests", "Outstanding work", &|client| client.pending_requests.into()),
    ];
    for (name, help, part) in gauges {
        if labelled {
            let family = Labelled::<Gauge>::default();
            for tenant in &status.tenants {
                let clients = status.clients.iter().filter(|client| client.tenant == tenant.name);
                family.get_or_create(&labels(&tenant.name)).set(signed(clients.map(part).sum()));
            }
            registry.register(name, help, family);
        } else {
            let sum = status.clients.iter().map(part).sum();
            registry.register(name, help, ConstGauge::new(signed(sum)));
        }
    }
    for (name, help, _) in Counters::default().each() {
        if labelled {
            let family = Labelled::<Total>::default();
            for tenant in &status.tenants {
                let value = tenant.counters.get(name).copied().unwrap_or(0);
                family.get_or_create(&labels(&tenant.name)).inc_by(value);
            }
            registry.register(name, help, family);
        } else {
            let value = status.counters.get(name).copied().unwrap_or(0);
            registry.register(name, help, ConstCounter::new(value));
        }
    }
}

/// The body of a scrape.
pub fn render(Overview { status, daemon_counters, latencies }: &Overview) -> String {
    let mut registry = Registry::with_prefix("mpxyd");
    let build = [("version", label(&status.version)), ("fabric", label(&status.fabric))];
    registry.register("build", "The running version and its fabric", Info::new(build));

    let gauges: [Counter; 3] = [
        ("uptime_seconds", "Time since the start", status.uptime_ms / 1000),
        ("draining", "1 while new clients are refused", (status.state != "running").into()),
        ("workers", "Worker threads", status.workers.into()),
    ];
    for (name, help, value) in gauges {
        registry.register(name, help, ConstGauge::new(signed(value)));
    }
    register_by_tenant(&mut registry, status);
    let names = status.tenants.iter().map(|tenant| tenant.name.clone());
    registry.register(
        "request_latency_seconds",
        "From a work request's intake to its success, for a sample of them",
        Latencies(names.zip(latencies.iter().copied()).collect()),
    );
    let (held, limit) = (Labelled::<Gauge>::default(), Labelled::<Gauge>::default());
    for (name, usage) in &status.resources {
        let labels = vec![("resource", label(name))];
        held.get_or_create(&labels).set(signed(usage.held));
        if let Some(most) = usage.limit {
            limit.get_or_create(&labels).set(signed(most));
        }
    }
    registry.register("resource_held", "What clients make the daemon hold", held);
    registry.register("resource_limit", "The most that they may", limit);
    let ports = Labelled::<Gauge>::default();
    for port in &status.ports {
        let labels = vec![("device", label(&port.device)), ("port", port.number.to_string())];
        ports.get_or_create(&labels).set(port.active.into());
    }
    registry.register("port_active", "1 while the port's link is up", ports);
    for (name, help, value) in daemon_counters {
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
        let status = Status { ports: vec![port], ..Status::default() };
        let text = render(&Overview {
            status,
            daemon_counters: vec![("n", "N", 7)],
            ..Overview::default()
        });
        assert!(text.contains(r#"mpxyd_port_active{device="a\"} 1\nb\\",port="1"} 0"#), "{text}");
        assert!(text.contains("\nmpxyd_n_total 7\n"), "{text}");
    }
}
