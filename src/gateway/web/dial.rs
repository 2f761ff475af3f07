//! Opening a connection for a sandbox. The address that was checked is the one dialled.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket},
    time::Duration,
};

use futures_util::future::select_ok;
use nacelle_schema::{Code, Error, Result, entities::Agent, refuse};
use tokio::{net::TcpStream, sync::Semaphore};

use crate::gateway::egress::{Permit, Target, Zone};

const TIMEOUT: Duration = Duration::from_secs(20);
/// The head start of each address over the next, so that a dead one costs little.
const STAGGER: Duration = Duration::from_millis(250);
const MAX_ADDRESSES: usize = 8;

/// A lookup holds one of the threads that also commit messages, and cannot be cancelled.
static LOOKUPS: Semaphore = Semaphore::const_new(64);

pub fn permit(agent: &Agent, target: &Target) -> Result<Permit> {
    Permit::of(&agent.config.egress, target)
        .ok_or_else(|| forbidden(agent, format!("this agent's egress policy does not allow {target}")))
}

fn forbidden(agent: &Agent, cause: String) -> Error {
    let folder = &agent.folder;
    Code::Forbidden.because(format!(
        "{cause}; the operator can list it with `ncl groups config update {folder} --egress`"
    ))
}

pub async fn dial(agent: &Agent, target: &Target) -> Result<TcpStream> {
    let permit = permit(agent, target)?;
    let unreachable = |error: io::Error| Code::Unavailable.because(format!("cannot reach {target}: {error}"));
    let connect = async {
        let mut addresses = resolve(target).await.map_err(unreachable)?;
        addresses.retain(|address| permit.admits(address.ip(), is_own(*address)));
        if addresses.is_empty() {
            return Err(forbidden(agent, format!("{target} is not a public address")));
        }
        let attempts = addresses.into_iter().take(MAX_ADDRESSES).zip(0..).map(|(address, place)| {
            Box::pin(async move {
                if place > 0 {
                    tokio::time::sleep(STAGGER * place).await;
                }
                TcpStream::connect(address).await
            })
        });
        let (stream, _slower) = select_ok(attempts).await.map_err(unreachable)?;
        stream.set_nodelay(true)?;
        Ok(stream)
    };
    match tokio::time::timeout(TIMEOUT, connect).await {
        Ok(connected) => connected,
        Err(_) => refuse!(Unavailable, "cannot reach {target}: no answer within {TIMEOUT:?}"),
    }
}

async fn resolve(target: &Target) -> io::Result<Vec<SocketAddr>> {
    use std::net::ToSocketAddrs;
    let (name, port) = (target.name(), target.port);
    if let Ok(address) = name.parse::<IpAddr>() {
        return Ok(vec![(address, port).into()]);
    }
    let place = LOOKUPS.acquire().await.map_err(io::Error::other)?;
    nacelle_actors::blocking(move || ((name, port).to_socket_addrs().map(Vec::from_iter), place).0).await
}

/// The kernel would send to one of its own addresses from that same address. Asking sends nothing.
fn is_own(address: SocketAddr) -> bool {
    let source = || {
        let any: IpAddr =
            if address.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
        let socket = UdpSocket::bind((any, 0))?;
        socket.connect(address)?;
        socket.local_addr()
    };
    Zone::of(address.ip()) == Zone::Public && source().is_ok_and(|source| source.ip() == address.ip())
}
