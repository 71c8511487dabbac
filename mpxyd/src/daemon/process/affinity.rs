//! Which CPUs each worker runs on.

use mcm_proto::PortInfo;
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;
use tracing::{debug, warn};

use crate::config::Config;

const THIS_THREAD: Pid = Pid::from_raw(0);

/// Where workers may go.
#[derive(Debug)]
pub struct Plan {
    mode: u8,
    base: usize,
    inherited: Vec<usize>,
    /// The inherited CPUs on the adapter's NUMA node.
    local: Vec<usize>,
}

/// Whether a list such as `0-3,8` holds `cpu`.
fn list_holds(list: &str, cpu: usize) -> bool {
    list.trim().split(',').any(|part| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        first.parse().is_ok_and(|first| cpu >= first) && last.parse().is_ok_and(|last| cpu <= last)
    })
}

impl Plan {
    /// Follows `mcm_affinity` on this host. Locality counts only if all adapters share a node.
    pub fn new(config: &Config, ports: &[PortInfo]) -> Self {
        let set = sched_getaffinity(THIS_THREAD).unwrap_or_default();
        let inherited: Vec<_> =
            (0..CpuSet::count()).filter(|c| set.is_set(*c) == Ok(true)).collect();
        let node = ports.first().and_then(|port| port.limits.numa_node);
        let list = node
            .filter(|_| ports.iter().all(|port| port.limits.numa_node == node))
            .and_then(|node| {
                std::fs::read_to_string(format!("/sys/devices/system/node/node{node}/cpulist")).ok()
            })
            .unwrap_or_default();
        let local = inherited.iter().copied().filter(|cpu| list_holds(&list, *cpu)).collect();
        let (mode, base) = (config.mcm_affinity, config.mcm_affinity_base_mic.into());
        if mode != 0 && base != 0 && !inherited.contains(&base) {
            warn!("mcm_affinity_base_mic {base} is not a CPU that we may use; taking the next one");
        }
        Self { mode, base, inherited, local }
    }

    /// The CPUs of worker `index`; none if it is left alone.
    pub fn cpus(&self, index: u16) -> Vec<usize> {
        let from_base = |skip| {
            let first = self.inherited.iter().position(|cpu| *cpu >= self.base).unwrap_or(0);
            self.inherited.iter().cycle().skip(first + skip).take(1).copied().collect()
        };
        match (self.mode, self.base, self.local.first()) {
            (0, ..) => Vec::new(),
            (1, 0, _) => self.local.clone(),
            (1, ..) => from_base(index.into()),
            (_, 0, Some(first)) => vec![*first],
            _ => from_base(0),
        }
    }
}

/// Keeps this thread on `cpus`, if there are any.
pub fn pin(cpus: &[usize]) {
    if cpus.is_empty() {
        return;
    }
    let mut set = CpuSet::new();
    let filled = cpus.iter().try_for_each(|cpu| set.set(*cpu));
    match filled.and_then(|()| sched_setaffinity(THIS_THREAD, &set)) {
        Ok(()) => debug!("running on CPUs {cpus:?}"),
        Err(error) => warn!("cannot run on CPUs {cpus:?}: {error}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn three_workers(mode: u8, base: usize, local: &[usize]) -> [Vec<usize>; 3] {
        let plan = Plan { mode, base, inherited: vec![2, 4, 6, 7], local: local.into() };
        [0, 1, 2].map(|index| plan.cpus(index))
    }

    #[test]
    fn workers_stay_within_the_inherited_set() {
        assert_eq!(three_workers(1, 5, &[]), [[6], [7], [2]]);
        assert_eq!(three_workers(1, 99, &[]), [[2], [4], [6]]);
        assert_eq!(three_workers(2, 4, &[6]), [[4], [4], [4]]);
        assert_eq!(three_workers(0, 4, &[6]), [[0; 0]; 3]);
    }

    #[test]
    fn without_a_base_locality_decides() {
        assert_eq!(three_workers(1, 0, &[6, 7]), [[6, 7]; 3]);
        assert_eq!(three_workers(2, 0, &[6, 7]), [[6]; 3]);
        assert_eq!(three_workers(1, 0, &[]), [[0; 0]; 3]);
        assert_eq!(Vec::from_iter((0..12).filter(|c| list_holds("1-3,8\n", *c))), [1, 2, 3, 8]);
    }
}
