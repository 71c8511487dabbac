//! RDMA devices as the kernel lists them, which needs neither libibverbs nor a right to use them.

use std::fs;
use std::net::Ipv6Addr;
use std::path::{Path, PathBuf};

use mcm_proto::Gid;
use proxy_io::fabric::host::{GidEntry, is_channel_adapter};

/// A device.
pub struct Device {
    pub name: String,
    /// Whether it is InfiniBand or RoCE.
    pub usable: bool,
    /// The name of its node in `/dev/infiniband`.
    pub node: Option<String>,
    pub ports: Vec<Port>,
}

/// A port.
pub struct Port {
    pub number: u8,
    /// `ACTIVE`, `INIT`, `DOWN` and so on.
    pub state: String,
    pub roce: bool,
    pub lid: String,
    pub rate: String,
    /// The network interface behind a RoCE port.
    pub interface: Option<String>,
    /// In the order of the table.
    pub gids: Vec<GidEntry>,
    /// The partitions that it is in.
    pub pkeys: Vec<u16>,
}

fn read(path: PathBuf) -> Option<String> {
    Some(fs::read_to_string(path).ok()?.trim().to_owned())
}

/// The names and paths in a folder, sorted.
fn list(folder: PathBuf) -> Vec<(String, PathBuf)> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut list: Vec<_> =
        entries.map(|entry| (entry.file_name().to_string_lossy().into(), entry.path())).collect();
    list.sort();
    list
}

/// The devices in `folder`, which is `/sys/class/infiniband` outside tests.
pub fn devices(folder: &Path) -> Vec<Device> {
    let nodes = list(folder.with_file_name("infiniband_verbs"));
    let device = |(name, path): (String, PathBuf)| Device {
        usable: is_channel_adapter(&path),
        node: nodes
            .iter()
            .find(|node| read(node.1.join("ibdev")).as_ref() == Some(&name))
            .map(|node| node.0.clone()),
        ports: list(path.join("ports")).into_iter().filter_map(port).collect(),
        name,
    };
    list(folder.into()).into_iter().map(device).collect()
}

fn port((number, path): (String, PathBuf)) -> Option<Port> {
    let gid = |index: u8| {
        let gid = Gid(read(path.join(format!("gids/{index}")))?.parse::<Ipv6Addr>().ok()?.octets());
        let kind = || read(path.join(format!("gid_attrs/types/{index}"))).unwrap_or_default();
        (gid.0[8..] != [0; 8]).then(|| GidEntry { index, gid, v2: kind().ends_with("v2") })
    };
    let gids: Vec<_> = (0..=u8::MAX).filter_map(gid).collect();
    let interface = |entry: &GidEntry| read(path.join(format!("gid_attrs/ndevs/{}", entry.index)));
    let pkey = |(_, file)| u16::from_str_radix(read(file)?.strip_prefix("0x")?, 16).ok();
    let pkeys = list(path.join("pkeys")).into_iter().filter_map(pkey);
    Some(Port {
        pkeys: pkeys.filter(|pkey| pkey & 0x7fff != 0).collect(),
        number: number.parse().ok()?,
        state: read(path.join("state"))?.rsplit(' ').next()?.to_owned(),
        roce: read(path.join("link_layer"))? == "Ethernet",
        lid: read(path.join("lid")).unwrap_or_default(),
        rate: read(path.join("rate")).unwrap_or_default(),
        interface: gids.iter().find_map(interface),
        gids,
    })
}
