//! Socket activation and readiness, as sd_listen_fds(3) and sd_notify(3) describe them.

use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram, UnixListener};

use anyhow::{Context, Result};

pub fn activated_socket() -> Result<Option<UnixListener>> {
    listenfd::ListenFd::from_env().take_unix_listener(0).context("systemd's socket cannot be used")
}

/// Connected at the start, since the sandbox forbids connecting later.
#[derive(Default)]
pub struct Supervisor(Option<UnixDatagram>);

impl Supervisor {
    pub fn connect() -> Result<Self> {
        let Some(name) = std::env::var_os("NOTIFY_SOCKET") else { return Ok(Self(None)) };
        let connect = || {
            let address = match name.as_bytes().strip_prefix(b"@") {
                Some(name) => SocketAddr::from_abstract_name(name)?,
                None => SocketAddr::from_pathname(&name)?,
            };
            let socket = UnixDatagram::unbound()?;
            socket.connect_addr(&address).map(|()| Self(Some(socket)))
        };
        connect().with_context(|| format!("cannot reach NOTIFY_SOCKET {name:?}"))
    }

    pub fn tell(&self, state: &str) {
        if let Some(Err(error)) = self.0.as_ref().map(|socket| socket.send(state.as_bytes())) {
            tracing::warn!(%error, state, "cannot notify the service manager");
        }
    }
}
