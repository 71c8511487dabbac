use std::path::Path;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

fn read(text: &str) -> Loaded {
    parse("test.conf", text.as_bytes(), &[]).unwrap()
}

fn error(text: &str) -> String {
    parse("test.conf", text.as_bytes(), &[]).unwrap_err().to_string()
}

#[test]
fn the_defaults_are_those_of_the_parts() {
    let config = read("").config;
    assert_eq!(config.core_settings(config.listen, None), proxy_core::Settings::default());
    assert_eq!(config.service_settings(config.listen), mcm_proto::ServiceSettings::default());
    let (ours, theirs) = (config.fabric_options().unwrap(), proxy_io::fabric::Options::default());
    assert_eq!(format!("{ours:?}"), format!("{theirs:?}"));
}

#[test]
fn a_setting_reads_the_same_however_it_is_typed() {
    let long_comment = format!("#{} mcm_depth 17\nmcm_depth 777", "-".repeat(5000));
    for text in [
        "mcm_depth 777",
        "MCM_Depth\t \t777\r\n",
        "# old Mac\rmcm_depth 777\r",
        "\u{feff}mcm_depth 777\n",
        "  # indented\n\tmcm_depth 777 # trailing\n",
        "mcm_depth 777#tight",
        "; other\n// comments\nmcm_depth 777 ; too",
        "mcm_depth = 777",
        "mcm_depth=777",
        "mcm-depth: \"777\"",
        "mcm_depth\u{a0}“777”",
        "mcm_depth 0x309",
        "mcm_depth 100\nmcm_depth 777",
        &long_comment,
    ] {
        let Loaded { config, warnings } = read(text);
        assert_eq!((config.mcm_depth, warnings), (777, vec![]), "{text:?}");
    }
}

#[test]
fn other_encodings_are_read() {
    let units = || "\u{feff}mcm_depth 777\r\n".encode_utf16();
    let little: Vec<u8> = units().flat_map(u16::to_le_bytes).collect();
    let big: Vec<u8> = units().flat_map(u16::to_be_bytes).collect();
    for bytes in [&little, &big[..], b"# caf\xe9\nmcm_depth 777"] {
        assert_eq!(parse("f", bytes, &[]).unwrap().config.mcm_depth, 777);
    }
    assert!(parse("f", &little[2..], &[]).unwrap_err().to_string().contains("not UTF-8"));
    assert!(parse("f", b"key_file /caf\xe9", &[]).is_err());
}

#[test]
fn every_bad_value_is_named_with_its_place_and_range() {
    assert_eq!(
        error("\nworkers 0\nfabric udp\nmcm_depth\n"),
        "test.conf:2: workers: bad value \"0\"; it must be auto, or 1 to 256\n\
         test.conf:3: fabric: bad value \"udp\"; it must be one of auto, verbs, tcp\n\
         test.conf:4: mcm_depth: the value is missing; it must be 16 to 65536"
    );
}

#[test]
fn what_could_be_misread_is_refused() {
    for text in [
        "buffer_pool_mb 1 024",
        "buffer_pool_mb 2 GB",
        "buffer_pool_mb 1,024",
        "buffer_pool_mb 1.5",
        "buffer_pool_mb -1",
        "mcm_req_timeout_ms 4 s",
        "max_pinned_total 99999999999T",
        "socket_mode 0999",
        "key_file \"/open",
        "listen 127.0.0.1:70000",
        "metrics_listen 127.0.0.1",
        "lid_table 1=10.0.0.1,1=10.0.0.2",
    ] {
        assert!(error(text).starts_with("test.conf:1: "), "{text}");
    }
}

#[test]
fn an_unknown_key_is_refused_with_the_nearest_known_one() {
    for (typo, key) in [
        ("mcm_dept", "mcm_depth"),
        ("socket", "socket_path"),
        ("lisen", "listen"),
        ("soket_mode", "socket_mode"),
        ("tenant.red.soket_mode", "tenant.red.socket_mode"),
    ] {
        let expected = format!("test.conf:1: unknown key {typo:?}; the nearest is {key}");
        assert_eq!(error(&format!("{typo} 1")), expected);
    }
}

#[test]
fn values_are_adjusted_as_udapl_does_but_with_a_warning() {
    let Loaded { config, warnings } = read(
        "buffer_segment_size 100000\nbuffer_inline_threshold 512\nmcm_ib_inline 64\n\
         proxy_tx_depth 500\nmcm_depth 200 messages",
    );
    assert_eq!(config.buffer_segment_size, 131072);
    assert_eq!((config.buffer_inline_threshold, config.mcm_ib_inline), (256, 256));
    assert_eq!((config.proxy_tx_depth, config.mcm_depth), (512, 200));
    assert_eq!(warnings.len(), 5, "{warnings:?}");
}

#[test]
fn each_kind_of_value_is_read() {
    let config = read(
        "log_level 017\nsocket_mode 660\nmax_pinned_total 2 GiB\nmtu 1024\nlisten ::1\n\
         mcm_counters Yes\nkey_file /my keys/a#1 # note\nlid_table 7=10.0.0.7, 0x10=::1",
    )
    .config;
    assert_eq!((config.log_level, config.socket_mode), (15, Some(0o660)));
    assert_eq!((config.max_pinned_total, config.mtu), (Some(2 << 30), Some(3)));
    assert_eq!((config.listen.to_string().as_str(), config.mcm_counters), ("[::1]:7468", true));
    assert_eq!(config.key_file.as_deref(), Some(Path::new("/my keys/a#1")));
    let table = [(7, "10.0.0.7".parse().unwrap()), (16, "::1".parse().unwrap())];
    assert_eq!(config.lid_table, table);
    let shown = config.to_string();
    assert_eq!(read(&shown).config.to_string(), shown);
}

#[test]
fn affinity_2_sets_polling_unless_a_later_line_clears_it() {
    assert!(read("mcm_op_poll 0\nmcm_affinity 2").config.mcm_op_poll);
    assert!(!read("mcm_affinity 2\nmcm_op_poll 0").config.mcm_op_poll);
}

#[test]
fn overrides_win_over_the_file() {
    let with = |setting: &str| parse("f", b"workers 2", &[setting.into()]);
    assert_eq!(with("WORKERS=3").unwrap().config.workers, Some(3));
    assert_eq!(with("workers").unwrap_err().0, ["--set: \"workers\" is not KEY=VALUE"]);
}

#[test]
fn only_loopback_needs_no_key() {
    let valid = |text| read(text).config.validate().is_ok();
    assert!(valid("") && valid("listen [::1]:1") && valid("listen 127.0.0.2"));
    assert!(!valid("listen 0.0.0.0:1") && !valid("listen 192.0.2.1"));
    assert!(valid("listen 192.0.2.1\nkey_file /k") && valid("listen ::\nallow_unauthenticated 1"));
}

#[test]
fn hosts_are_named_as_in_ssh() {
    let environment = Environment {
        look_up: |name| {
            assert_eq!(name, "node7", "only a name is looked up");
            Ok(["127.0.1.1:0", "[2001:db8::7]:0", "192.0.2.7:0"].map(|a| a.parse().unwrap()).into())
        },
        ..Environment::default()
    };
    let read = |text: &str| reader::parse_in(&environment, "f", text.as_bytes(), &[]);
    for (text, address) in [
        ("node7", "192.0.2.7:7468"),
        ("node7:1 (ours)", "192.0.2.7:1"),
        ("LOCALHOST:0", "127.0.0.1:0"),
        ("[::1]", "[::1]:7468"),
        ("[fe80::1%lo]:9", "[fe80::1%1]:9"),
        ("fe80::1%lo", "[fe80::1%1]:7468"),
        ("[fe80::1%3]:9", "[fe80::1%3]:9"),
    ] {
        assert_eq!(read(&format!("listen {text}")).unwrap().config.listen.to_string(), address);
    }
    let config = read("metrics_listen node7:9\nlid_table 7=node7").unwrap().config;
    assert_eq!(config.metrics_listen, Some(([192, 0, 2, 7], 9).into()));
    assert_eq!(config.lid_table, [(7, [192, 0, 2, 7].into())]);
    for (text, why) in [
        ("7468", "neither a name nor an IP address"),
        ("10.1.2:1", "neither a name nor an IP address"),
        ("[fe80::1%absent0]:1", "no interface \"absent0\""),
    ] {
        let error = read(&format!("listen {text}")).unwrap_err().to_string();
        assert!(error.contains(why), "{error}");
    }
}

#[test]
fn tenants_are_read_and_shown_again() {
    let text = b"Tenant.Job-7.Socket-Path /a\ntenant.job-7.max_bytes_per_second 8M";
    let config = parse("f", text, &["tenant.42.socket_path=/b".into()]).unwrap().config;
    config.validate().unwrap();
    assert_eq!(Vec::from_iter(config.tenants.keys()), ["42", "job-7"]);
    assert_eq!(config.tenants["job-7"].max_bytes_per_second, 8 << 20);
    assert_eq!(read(&config.to_string()).config.tenants, config.tenants);
}

#[test]
fn a_tenant_that_would_not_be_what_was_meant_is_refused() {
    for (text, why) in [
        ("tenant.red 1", "is not tenant.NAME.KEY"),
        ("tenant.a.b.socket_path /a", "bad tenant name \"a.b\""),
        ("tenant.red.workers 1", "only for the whole daemon"),
        ("tenant.red.max_clients 0", "tenant.red.max_clients: bad value"),
    ] {
        assert!(error(text).contains(why), "{}", error(text));
    }
    for (text, why) in [
        ("tenant.red.socket_path /a\ntenant.rde.max_clients 1", "no tenant.rde.socket_path"),
        ("socket_path /a\ntenant.red.socket_path /a", "red and default have the same socket"),
        ("tenant.default.key_file /k", "only limits and rates"),
    ] {
        let error = read(text).config.validate().unwrap_err().to_string();
        assert!(error.contains(why), "{error}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn whatever_is_accepted_reads_back_the_same(
        key in 0..KEYS.len(),
        value in "[0-9]{1,4}[kM]?|[ -~é\t]{0,12}",
    ) {
        if let Ok(loaded) = parse("f", format!("{} {value}", KEYS[key].name).as_bytes(), &[]) {
            let shown = loaded.config.to_string();
            prop_assert_eq!(read(&shown).config.to_string(), shown);
        }
    }
}
