//! The findings on hosts that this one is not, from a made-up sysfs.

use std::fs;
use std::io::ErrorKind;

use proxy_io::fabric::verbs::NoUsablePort;

use super::adapters::{Host, examine};
use super::*;

/// How opening a device goes.
type Open = Result<(), ErrorKind>;

const WORKS: Open = Ok(());

const ROCE: &str = "node_type=1: CA,ports/1/state=4: ACTIVE,ports/1/link_layer=Ethernet,\
    ports/1/gids/0=fe80::1,ports/1/gid_attrs/types/0=RoCE v2,ports/1/gid_attrs/ndevs/0=eth3,\
    ports/1/gids/1=::";
const ADDRESS: &str = "ports/1/gids/2=::ffff:10.0.0.1,ports/1/gid_attrs/types/2=IB/RoCE v1,\
    ports/1/gids/3=::ffff:10.0.0.1,ports/1/gid_attrs/types/3=RoCE v2";
const INFINIBAND: &str = "node_type=1: CA,ports/1/state=4: ACTIVE,ports/1/link_layer=InfiniBand,\
    ports/1/lid=0x7,ports/1/gids/0=fe80::1,ports/2/state=2: INIT,ports/2/link_layer=InfiniBand";

/// The report on a host with one device, `hca0`, that has these files, or with none.
fn doctor(files: &[&str], settings: &str, open: Open) -> String {
    let sysfs = tempfile::tempdir().unwrap();
    let devices = sysfs.path().join("infiniband");
    for (name, text) in
        files.iter().flat_map(|list| list.split(',')).filter_map(|file| file.split_once('='))
    {
        let path = devices.join("hca0").join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, format!("{text}\n")).unwrap();
    }
    let config = crate::config::parse("test", settings.as_bytes(), &[]).unwrap().config;
    let mut report = Report::default();
    let host = Host {
        devices: sysfs::devices(&devices),
        open: &|_| Ok(open?),
        find_port: &|| open.map_err(|_| NoUsablePort::NoDevice),
        running: None,
    };
    examine(&config, &host, &mut report);
    report.to_string()
}

#[track_caller]
fn assert_says(report: &str, fails: bool, phrases: &[&str]) {
    assert_eq!(report.contains("FAIL"), fails, "{report}");
    for phrase in phrases {
        assert!(report.contains(phrase), "no {phrase:?} in:\n{report}");
    }
}

#[test]
fn no_adapter_is_a_problem_only_if_verbs_is_asked_for() {
    assert_says(&doctor(&[], "", WORKS), false, &["tcp, since this host has no RDMA adapter"]);
    assert_says(&doctor(&[], "fabric verbs", WORKS), true, &["no RDMA device", "rdma link add"]);
    assert_says(&doctor(&["node_type=4: RNIC"], "", WORKS), false, &["tcp", "neither InfiniBand"]);
}

#[test]
fn a_named_device_means_verbs() {
    let phrases = ["verbs, since `device` names mlx5_0", "there is no mlx5_0"];
    assert_says(&doctor(&[], "device mlx5_0", WORKS), true, &phrases);
    assert_says(&doctor(&[], "device mlx5_0\nfabric tcp", WORKS), false, &["tcp, as set"]);
}

#[test]
fn auto_passes_over_an_adapter_that_cannot_be_used_and_says_why() {
    let phrases = ["warn  fabric: tcp, since no port", "provider", "modprobe ib_uverbs"];
    assert_says(&doctor(&[ROCE, ADDRESS], "", Err(ErrorKind::NotFound)), false, &phrases);
}

#[test]
fn a_port_outside_the_partition_is_named() {
    let port = [INFINIBAND, "ports/1/pkeys/0=0x7fff,ports/1/pkeys/1=0x8012,ports/1/pkeys/2=0x0000"];
    assert_says(&doctor(&port, "pkey 0x12", WORKS), false, &["ok    hca0 port 1"]);
    assert_says(&doctor(&port, "pkey 0x13", WORKS), true, &["0x0013", "one of 0x7fff, 0x8012\n"]);
}

#[test]
fn the_gid_in_use_is_named() {
    let healthy = ["ok    hca0 port 1: active, RoCE v2 on eth3", "GID 10.0.0.1 (index 3)"];
    assert_says(&doctor(&[ROCE, ADDRESS], "", WORKS), false, &healthy);
    assert_says(&doctor(&[ROCE, ADDRESS], "gid_index 2", WORKS), false, &["RoCE v1", "index 2"]);
    assert_says(&doctor(&[ROCE, ADDRESS], "gid_index 1", WORKS), true, &["one of [0, 2, 3]"]);
    assert_says(&doctor(&[ROCE], "", WORKS), false, &["link-local", "dev eth3"]);
}

#[test]
fn a_port_that_is_down_fails_only_if_it_is_the_last() {
    assert_says(&doctor(&[INFINIBAND], "", WORKS), false, &["LID 0x7", "subnet manager"]);
    assert_says(&doctor(&[INFINIBAND], "device hca0:2", WORKS), true, &["no port can carry"]);
    assert_says(
        &doctor(&[ROCE, "ports/1/state=1: DOWN"], "", WORKS),
        true,
        &["ip link set eth3 up"],
    );
}

#[test]
fn a_wrong_or_closed_device_is_explained() {
    assert_says(&doctor(&[ROCE], "device mlx9", WORKS), true, &["no mlx9", "one of hca0"]);
    let unlisted = Err(ErrorKind::NotFound);
    assert_says(&doctor(&[ROCE, ADDRESS], "fabric verbs", unlisted), true, &["modprobe ib_uverbs"]);
}

#[test]
fn a_low_memlock_limit_comes_with_the_need_and_the_fix() {
    let judged = |limit| {
        let mut report = Report::default();
        service::judge_memlock("it", limit, &mut report);
        report.to_string()
    };
    assert_says(&judged(Some(64 << 10)), true, &["64 KiB", "at least 5120 KiB", "ulimit -l"]);
    assert_says(&judged(Some(8 << 20)), false, &["warn", "8192 KiB", "LimitMEMLOCK"]);
    assert_says(&judged(None), false, &["no limit"]);
}
