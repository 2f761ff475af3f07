//! Where an agent's web traffic may go. These decisions are pure: nothing here resolves or dials.

use std::{
    fmt,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    str::FromStr,
};

use nacelle_schema::{Code, Error, Result, entities::Egress, refuse, text::preview};
use url::Host;

/// A host in its one canonical spelling, and a port.
#[derive(Debug, Clone, PartialEq)]
pub struct Target {
    pub host: Host,
    pub port: u16,
}

impl Target {
    pub fn parse(authority: &str, default_port: u16) -> Result<Self> {
        let (host, port) = host_and_port(authority)?;
        Ok(Self { host, port: port.unwrap_or(default_port) })
    }

    /// The host without the brackets of an IPv6 address.
    pub fn name(&self) -> String {
        address_of(&self.host).map_or_else(|| self.host.to_string(), |address| address.to_string())
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.host, self.port)
    }
}

fn host_and_port(text: &str) -> Result<(Host, Option<u16>)> {
    let invalid = || {
        let text = preview(text, 80);
        Code::Invalid
            .because(format!("{text:?} is not a host: write example.org, 10.0.0.5:8080 or [::1]:8080"))
    };
    let (host, port) = match text.rsplit_once(':').filter(|_| !text.ends_with(']')) {
        Some((host, port)) => (host, Some(port.parse().map_err(|_| invalid())?)),
        None => (text, None),
    };
    let is_name = |name: &str| {
        let is_label =
            |label: &str| !label.is_empty() && label.chars().all(|c| c.is_alphanumeric() || "-_".contains(c));
        name.len() <= 253 && name.split('.').all(is_label)
    };
    match Host::parse(host.strip_suffix('.').unwrap_or(host)).map_err(|_| invalid())? {
        Host::Domain(name) if !is_name(&name) => Err(invalid()),
        host => Ok((host, port)),
    }
}

fn address_of(host: &Host) -> Option<IpAddr> {
    match *host {
        Host::Domain(_) => None,
        Host::Ipv4(address) => Some(address.into()),
        Host::Ipv6(address) => Some(address.to_canonical()),
    }
}

/// One entry of an agent's list. Without a port it holds for every port.
enum Rule {
    Public,
    Host(Host, Option<u16>),
    /// `*.example.org`, kept as `.example.org`.
    Below(String, Option<u16>),
}

impl FromStr for Rule {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let below = text.strip_prefix("*.");
        match (below, host_and_port(below.unwrap_or(text))?) {
            (None, (Host::Domain(name), None)) if name == "public" => Ok(Self::Public),
            (None, (Host::Domain(name), None)) if name == "none" => {
                refuse!(Invalid, "`none` cannot be part of a list")
            }
            (None, (host, port)) => Ok(Self::Host(host, port)),
            (Some(_), (Host::Domain(name), port)) => Ok(Self::Below(format!(".{name}"), port)),
            (Some(_), _) => refuse!(Invalid, "{text:?}: `*.` goes before a name, not an address"),
        }
    }
}

/// Reads `--egress`: `none`, `public`, or hosts separated by commas.
pub fn parse(text: &str) -> Result<Egress> {
    let text = text.to_lowercase();
    let entries: Vec<_> =
        text.split(|c: char| c == ',' || c.is_whitespace()).filter(|entry| !entry.is_empty()).collect();
    match entries[..] {
        [] => refuse!(Invalid, "egress is `none`, `public`, or hosts separated by commas"),
        ["none"] => Ok(Egress::None),
        ["public"] => Ok(Egress::Public),
        _ => entries
            .iter()
            .map(|&entry| entry.parse::<Rule>().map(|_| entry.to_owned()))
            .collect::<Result<_>>()
            .map(Egress::Hosts),
    }
}

/// What kind of place an address is, from the widest audience to the narrowest.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Zone {
    Public,
    /// This machine, or a private network.
    Private,
    /// Link-local, metadata and whatever is not one host. No name is trusted to lead here.
    Reserved,
}

impl Zone {
    pub fn of(address: IpAddr) -> Self {
        match address.to_canonical() {
            IpAddr::V4(address) => Self::of_v4(address),
            IpAddr::V6(address) => Self::of_v6(address),
        }
    }

    fn of_v4(address: Ipv4Addr) -> Self {
        match address.octets() {
            // The metadata services of Alibaba Cloud and Azure lie outside the link-local range.
            [100, 100, 100, 200] | [168, 63, 129, 16] => Self::Reserved,
            [0 | 224.., ..] | [169, 254, ..] | [192, 0, 0 | 2, _] | [198, 51, 100, _] | [203, 0, 113, _] => {
                Self::Reserved
            }
            [10 | 127, ..]
            | [100, 64..=127, ..]
            | [172, 16..=31, ..]
            | [192, 168, ..]
            | [198, 18 | 19, ..] => Self::Private,
            _ => Self::Public,
        }
    }

    fn of_v6(address: Ipv6Addr) -> Self {
        match address.segments() {
            // NAT64 leads to the IPv4 address in the last four bytes.
            [0x64, 0xff9b, 0, 0, 0, 0, ..] => Self::of_v4(Ipv4Addr::from_bits(address.to_bits() as u32)),
            // The metadata services of AWS and Google Cloud.
            [0xfd00, 0xec2, ..] | [0xfd20, 0xce, ..] => Self::Reserved,
            [0, 0, 0, 0, 0, 0, 0, 1] | [0xfc00..=0xfdff, ..] => Self::Private,
            // Teredo and 6to4 carry an IPv4 address of the sender's choice.
            [0x2001, 0..=0x1ff | 0xdb8, ..] | [0x2002, ..] => Self::Reserved,
            [0x2000..=0x3ffe, ..] => Self::Public,
            _ => Self::Reserved,
        }
    }
}

/// Leave to look a target up. Each address that it has must still pass [`Permit::admits`].
pub struct Permit {
    widest: Zone,
    listed: Vec<IpAddr>,
}

impl Permit {
    /// Decided before any lookup, since a lookup itself carries the name to the outside.
    pub fn of(egress: &Egress, target: &Target) -> Option<Self> {
        let rules: Vec<Rule> = match egress {
            Egress::None => Vec::new(),
            Egress::Public => vec![Rule::Public],
            // Entries are checked when they are written. One that is wrong anyway allows nothing.
            Egress::Hosts(entries) => entries.iter().filter_map(|entry| entry.parse().ok()).collect(),
        };
        let covers = |port: &Option<u16>| port.is_none_or(|port| port == target.port);
        let zones = rules.iter().filter_map(|rule| match (rule, &target.host) {
            (Rule::Public, _) => Some(Zone::Public),
            (Rule::Host(host, port), asked) if host == asked && covers(port) => Some(Zone::Private),
            // Anyone may own a name below a listed one, and point it anywhere.
            (Rule::Below(suffix, port), Host::Domain(name)) if name.ends_with(suffix) && covers(port) => {
                Some(Zone::Public)
            }
            _ => None,
        });
        let listed = rules.iter().filter_map(|rule| match rule {
            Rule::Host(host, port) if covers(port) => address_of(host),
            _ => None,
        });
        Some(Self { widest: zones.max()?, listed: listed.collect() })
    }

    /// `is_own` says that the address is one of this machine's, which no firewall stands before.
    pub fn admits(&self, address: IpAddr, is_own: bool) -> bool {
        let zone = Zone::of(address).max(if is_own { Zone::Private } else { Zone::Public });
        zone <= self.widest || self.listed.contains(&address.to_canonical())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn allows(policy: &str, target: &str, resolved: &str) -> bool {
        let permit = Permit::of(&parse(policy).unwrap(), &Target::parse(target, 443).unwrap());
        permit.is_some_and(|permit| permit.admits(resolved.parse().unwrap(), false))
    }

    #[test]
    fn the_public_policy_refuses_every_inner_address() {
        let inner = "127.0.0.1 127.9.9.9 0.0.0.0 10.1.2.3 172.16.0.1 172.31.255.255 192.168.1.1 100.64.0.1 \
                     169.254.169.254 168.63.129.16 100.100.100.200 192.0.0.192 198.18.0.1 224.0.0.1 255.255.255.255 \
                     :: ::1 ::ffff:127.0.0.1 ::127.0.0.1 fe80::1 fc00::1 fd00:ec2::254 ff02::1 64:ff9b::a00:1 \
                     64:ff9b:1::1 2002:7f00:1:: 2001::1";
        for address in inner.split_whitespace() {
            assert!(!allows("public", "example.org", address), "{address}");
        }
        for address in
            ["1.2.3.4", "172.32.0.1", "100.128.0.1", "2606:4700::1", "::ffff:1.2.3.4", "64:ff9b::102:304"]
        {
            assert!(allows("public", "example.org", address), "{address}");
        }
    }

    #[test]
    fn this_machines_public_address_counts_as_private() {
        let permit = Permit::of(&Egress::Public, &Target::parse("example.org", 443).unwrap()).unwrap();
        assert!(!permit.admits([1, 2, 3, 4].into(), true));
    }

    #[test]
    fn a_list_allows_what_it_names() {
        for (policy, target, resolved, expected) in [
            ("none", "example.org", "1.2.3.4", false),
            ("Example.ORG", "EXAMPLE.org.:8443", "1.2.3.4", true),
            ("example.org", "www.example.org", "1.2.3.4", false),
            ("example.org", "1.2.3.4", "1.2.3.4", false),
            ("example.org:443", "example.org:22", "1.2.3.4", false),
            ("bücher.example", "xn--bcher-kva.example", "1.2.3.4", true),
            ("*.example.org", "a.b.example.org", "1.2.3.4", true),
            ("*.example.org", "badexample.org", "1.2.3.4", false),
            ("*.example.org", "example.org", "1.2.3.4", false),
            ("*.example.org", "a.example.org", "10.0.0.5", false),
            ("*.example.org, 10.0.0.5", "a.example.org", "10.0.0.5", true),
            ("wiki.lan", "wiki.lan", "10.0.0.5", true),
            ("wiki.lan", "wiki.lan", "169.254.169.254", false),
            ("169.254.1.1", "169.254.1.1", "169.254.1.1", true),
            ("public,127.0.0.1:3000", "example.org", "1.2.3.4", true),
            ("public,127.0.0.1:3000", "localhost:3000", "127.0.0.1", true),
            ("public,127.0.0.1:3000", "0x7f.1:7447", "127.0.0.1", false),
            ("[::1]:3000", "[0::1]:3000", "::1", true),
        ] {
            assert_eq!(allows(policy, target, resolved), expected, "{policy} {target} {resolved}");
        }
    }

    #[test]
    fn a_malformed_policy_is_refused() {
        for bad in [
            "",
            "https://example.org",
            "a.org/path",
            "a.org:http",
            "*",
            "*.10.0.0.1",
            "a..b",
            "none,a.org",
            "u@a.org",
        ] {
            assert!(parse(bad).is_err(), "{bad:?}");
        }
    }
}
