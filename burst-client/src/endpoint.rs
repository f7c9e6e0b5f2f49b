//! Reaching a server: one that listens on a path, or a private one that is started for us.

use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::Duration;

use burst_fmq::Deadline;
use burst_fmq::fork::Origin;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

use crate::{Error, Result};

/// What makes the `burst` program serve the socket on its standard input, and exit when it closes.
pub const PRIVATE_SERVER_ARGS: [&str; 2] = ["serve", "--private"];

pub(crate) const RETRY: Duration = Duration::from_millis(10);
const TIME_TO_EXIT: Duration = Duration::from_secs(1);

pub(crate) enum Endpoint {
    Socket(PathBuf),
    Private(Command),
}

impl Endpoint {
    /// The `burst` program named by `BURST_SERVER`, or beside this one, or on `PATH`.
    pub fn default_server() -> Command {
        let beside = std::env::current_exe().ok().map(|program| program.with_file_name("burst"));
        let program = std::env::var_os("BURST_SERVER").map(PathBuf::from);
        let program =
            program.or(beside.filter(|path| path.is_file())).unwrap_or_else(|| "burst".into());
        let mut command = Command::new(program);
        command.args(PRIVATE_SERVER_ARGS);
        command
    }

    pub fn open(&mut self, deadline: Deadline) -> Result<(UnixStream, Option<PrivateServer>)> {
        match self {
            Self::Socket(path) => connect(path, deadline).map(|socket| (socket, None)),
            Self::Private(command) => spawn(command).map(|(socket, server)| (socket, Some(server))),
        }
        .map_err(|cause| self.blame(cause))
    }

    pub fn blame(&self, cause: io::Error) -> Error {
        match self {
            Self::Socket(path) => Error::Connect { path: path.clone(), cause },
            Self::Private(command) => Error::Spawn { program: command.get_program().into(), cause },
        }
    }
}

/// Keeps trying while the server is not there yet, or has a full backlog.
fn connect(path: &Path, deadline: Deadline) -> io::Result<UnixStream> {
    let address = SocketAddrUnix::new(path)?;
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    loop {
        let socket = UnixStream::from(net::socket_with(
            AddressFamily::UNIX,
            SocketType::STREAM,
            flags,
            None,
        )?);
        let Err(error) = net::connect(&socket, &address).map_err(io::Error::from) else {
            return socket.set_nonblocking(false).map(|()| socket);
        };
        let may_pass = matches!(
            error.kind(),
            ErrorKind::NotFound | ErrorKind::ConnectionRefused | ErrorKind::WouldBlock
        );
        if !may_pass || deadline.has_passed() {
            return Err(error);
        }
        thread::sleep(RETRY);
    }
}

fn spawn(command: &mut Command) -> io::Result<(UnixStream, PrivateServer)> {
    let (ours, theirs) = UnixStream::pair()?;
    // In a group of its own, so that Ctrl-C leaves its owner to decide when it ends.
    let child = command.stdin(OwnedFd::from(theirs)).process_group(0).spawn();
    // The command would otherwise keep the server's end open, and hide the server's death.
    command.stdin(Stdio::null());
    Ok((ours, PrivateServer { child: child?, origin: Origin::here() }))
}

/// Reaps a private server, which exits when its socket closes.
pub(crate) struct PrivateServer {
    child: Child,
    origin: Origin,
}

impl PrivateServer {
    pub fn id(&self) -> u32 {
        self.child.id()
    }
}

impl Drop for PrivateServer {
    fn drop(&mut self) {
        let deadline = Deadline::after(TIME_TO_EXIT);
        while !self.origin.is_inherited() && matches!(self.child.try_wait(), Ok(None)) {
            if deadline.has_passed() {
                let _ = self.child.kill();
            }
            thread::sleep(Duration::from_micros(500));
        }
    }
}
