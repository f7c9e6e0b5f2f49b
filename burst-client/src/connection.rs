//! The socket to a server, and the thread that watches it and answers its pulls.

use std::collections::HashMap;
use std::io::{self, ErrorKind};
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use burst_fmq::fork::{Origin, Socket};
use burst_fmq::{Deadline, clock, socket};
use burst_protocol::Failure;
use burst_protocol::control::{self, Answer, ClientMessage, Id, Note, Question, ServerMessage};
use parking_lot::Mutex;

use crate::channel::Port;
use crate::endpoint::{Endpoint, PrivateServer};
use crate::source::open_beneath;
use crate::{Error, Result};

/// A server that leaves its socket full for this long is given up on.
const SEND_TIMEOUT: Duration = Duration::from_secs(10);
/// Allowed for the handshake even if the time to connect has run out.
const MIN_HANDSHAKE_TIME: Duration = Duration::from_secs(2);

enum Event {
    Answer(Result<Answer, Failure>, Option<OwnedFd>),
    NeedFile(String),
}

#[derive(Default)]
struct Routes {
    questions: HashMap<Id, Sender<Event>>,
    bursts: HashMap<Id, Arc<Port>>,
}

/// The part of a connection that its watcher shares.
pub(crate) struct Link {
    socket: Socket,
    origin: Origin,
    /// The server's clock less ours: zero, unless time namespaces differ.
    clock_offset: i64,
    dead: AtomicBool,
    last_id: AtomicU64,
    sending: Mutex<()>,
    routes: Mutex<Routes>,
}

pub(crate) struct Connection {
    pub link: Arc<Link>,
    watcher: Option<JoinHandle<()>>,
    pub server: Option<PrivateServer>,
}

/// A model, burst or buffer in the server, which is released on drop.
pub(crate) struct Remote {
    pub connection: Arc<Connection>,
    pub id: Id,
}

impl Connection {
    pub fn open(endpoint: &mut Endpoint, timeout: Duration) -> Result<Arc<Self>> {
        let deadline = Deadline::after(timeout);
        let (socket, server) = endpoint.open(deadline)?;
        let socket = Socket::new(socket)?;
        let clock_offset = shake_hands(&socket, deadline).map_err(|error| match error {
            Error::Io(cause) => {
                endpoint.blame(io::Error::new(cause.kind(), format!("it did not answer: {cause}")))
            }
            error => error,
        })?;
        let link = Arc::new(Link {
            socket,
            origin: Origin::here(),
            clock_offset,
            dead: AtomicBool::new(false),
            last_id: AtomicU64::new(0),
            sending: Mutex::new(()),
            routes: Mutex::default(),
        });
        let watched = Arc::clone(&link);
        let watcher =
            thread::Builder::new().name("burst-watch".into()).spawn(move || watched.watch())?;
        Ok(Arc::new(Self { link, watcher: Some(watcher), server }))
    }

    /// Takes an id for something that a question is about to create.
    pub fn reserve(self: &Arc<Self>) -> Remote {
        Remote { connection: Arc::clone(self), id: self.link.next_id() }
    }

    /// Asks a question that creates nothing.
    pub fn ask(
        &self,
        question: Question,
        descriptors: &[BorrowedFd<'_>],
        deadline: Deadline,
    ) -> Result<Answer> {
        Ok(self.link.ask(self.link.next_id(), question, descriptors, None, deadline)?.0)
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        let watcher = self.watcher.take();
        if self.link.origin.is_inherited() {
            // That thread does not exist in this process.
            return std::mem::forget(watcher);
        }
        self.link.hang_up();
        let _ = watcher.map(JoinHandle::join);
    }
}

impl Drop for Remote {
    fn drop(&mut self) {
        let link = &self.connection.link;
        if link.check_origin().is_ok() {
            let _ = link.send(&ClientMessage::Release(self.id), &[]);
            let port = link.routes.lock().bursts.remove(&self.id);
            drop(port);
        }
    }
}

fn shake_hands(socket: &UnixStream, deadline: Deadline) -> Result<i64> {
    socket.set_write_timeout(Some(SEND_TIMEOUT))?;
    socket.set_read_timeout(Some(deadline.remaining().max(MIN_HANDSHAKE_TIME)))?;
    let before = clock::now();
    // A server that refuses us may have closed already, and its reason is still there to read.
    let _ = socket::send(socket, &control::greeting(control::VERSION), &[]);
    match control::greeted_version(&socket::receive(socket, control::GREETING_BYTES)?.bytes) {
        Some(control::VERSION) => {}
        Some(theirs) => return Err(Error::Version { ours: control::VERSION, theirs }),
        None => return Err(Error::protocol("it is not a Burst server")),
    }
    let welcome = socket::receive(socket, control::MAX_MESSAGE_BYTES)?;
    let Ok(ServerMessage::Welcome(verdict)) = control::decode(&welcome.bytes) else {
        return Err(Error::protocol("it sent no welcome"));
    };
    let (theirs, after) = (verdict?, clock::now());
    socket.set_read_timeout(None)?;
    // Erring early means that the server never starts a call that we have already given up.
    Ok(if (before..=after).contains(&theirs) { 0 } else { theirs.wrapping_sub(after) as i64 })
}

impl Link {
    fn next_id(&self) -> Id {
        self.last_id.fetch_add(1, Relaxed) + 1
    }

    #[inline]
    pub fn check_origin(&self) -> Result<()> {
        if self.origin.is_inherited() { Err(Error::Forked) } else { Ok(()) }
    }

    #[inline]
    pub fn is_dead(&self) -> bool {
        self.dead.load(SeqCst)
    }

    /// A deadline as the server's clock has it.
    #[inline]
    pub fn on_server(&self, deadline: Deadline) -> u64 {
        if deadline == Deadline::NEVER {
            deadline.0
        } else {
            deadline.0.saturating_add_signed(self.clock_offset)
        }
    }

    pub fn hang_up(&self) {
        self.dead.store(true, SeqCst);
        let _ = self.socket.shutdown(Shutdown::Both);
    }

    pub fn send(&self, message: &ClientMessage, descriptors: &[BorrowedFd<'_>]) -> Result<()> {
        self.check_origin()?;
        let bytes = control::encode(message);
        if bytes.len() > control::MAX_MESSAGE_BYTES {
            return Err(Error::invalid(format!(
                "a message is limited to {} bytes",
                control::MAX_MESSAGE_BYTES
            )));
        }
        let _turn = self.sending.lock();
        socket::send(&self.socket, &bytes, descriptors).map_err(|error| {
            self.hang_up();
            match error.kind() {
                ErrorKind::BrokenPipe | ErrorKind::ConnectionReset | ErrorKind::WouldBlock => {
                    Error::ServerDied
                }
                _ => error.into(),
            }
        })
    }

    /// Directs a burst's pulls and parcels to `port`, and closes it when the server goes.
    pub fn attach(&self, id: Id, port: Arc<Port>) {
        self.routes.lock().bursts.insert(id, port);
    }

    /// Asks and waits. Files that the server asks for meanwhile are opened beneath `folder`.
    pub fn ask(
        &self,
        id: Id,
        question: Question,
        descriptors: &[BorrowedFd<'_>],
        folder: Option<&Path>,
        deadline: Deadline,
    ) -> Result<(Answer, Option<OwnedFd>)> {
        self.check_origin()?;
        let (sender, events) = mpsc::channel();
        self.routes.lock().questions.insert(id, sender);
        // Once the watcher has ended, the socket is shut and this fails.
        let sent = self.send(&ClientMessage::Ask(id, question), descriptors);
        let outcome = sent.and_then(|()| self.await_answer(id, &events, folder, deadline));
        self.routes.lock().questions.remove(&id);
        outcome
    }

    fn await_answer(
        &self,
        id: Id,
        events: &Receiver<Event>,
        folder: Option<&Path>,
        deadline: Deadline,
    ) -> Result<(Answer, Option<OwnedFd>)> {
        loop {
            match events.recv_timeout(deadline.remaining()) {
                Ok(Event::Answer(answer, descriptor)) => return Ok((answer?, descriptor)),
                Ok(Event::NeedFile(name)) => self.send_file(id, open_beneath(folder, &name))?,
                Err(RecvTimeoutError::Timeout) => {
                    return Err(Error::DeadlineMissed { persistent: false });
                }
                Err(RecvTimeoutError::Disconnected) => return Err(Error::ServerDied),
            }
        }
    }

    fn send_file(&self, id: Id, file: Result<OwnedFd, String>) -> Result<()> {
        match file {
            Ok(file) => self.send(&ClientMessage::File(id, Ok(())), &[file.as_fd()]),
            Err(reason) => self.send(&ClientMessage::File(id, Err(reason)), &[]),
        }
    }

    fn watch(&self) {
        while self.route_one().is_ok() {}
        self.hang_up();
        let routes = std::mem::take(&mut *self.routes.lock());
        routes.bursts.values().for_each(|port| port.close());
    }

    fn route_one(&self) -> Result<()> {
        let mut message = socket::receive(&self.socket, control::MAX_MESSAGE_BYTES)?;
        let descriptor = message.descriptors.pop();
        let port = |id| self.routes.lock().bursts.get(&id).cloned();
        let tell = |id, event| {
            self.routes.lock().questions.get(&id).is_some_and(|asker| asker.send(event).is_ok())
        };
        match control::decode(&message.bytes).map_err(Error::protocol)? {
            ServerMessage::Answer(id, answer) => {
                if !tell(id, Event::Answer(answer, descriptor)) {
                    self.send(&ClientMessage::Release(id), &[])?;
                }
            }
            ServerMessage::NeedFile(id, name) => {
                if !tell(id, Event::NeedFile(name)) {
                    self.send_file(id, Err("the client stopped waiting".into()))?;
                }
            }
            ServerMessage::Pull(id, slots) => {
                let Some(port) = port(id) else { return Ok(()) };
                for slot in slots {
                    // Held until it is sent, so that the slot's free cannot overtake its memory.
                    let hold = port.cache.find(slot);
                    let memory = hold.as_ref().map(|hold| hold.memory());
                    let note = Note::Memory(slot, memory.map(|memory| memory.extent()));
                    self.send(&ClientMessage::Note(id, note), memory.map(AsFd::as_fd).as_slice())?;
                }
            }
            ServerMessage::Parcel(id, parcel) => {
                if let Some(port) = port(id) {
                    port.deliver(parcel, descriptor)?;
                }
            }
            ServerMessage::Welcome(_) => return Err(Error::protocol("it sent a second welcome")),
        }
        Ok(())
    }
}

/// For an answer of another kind than the question calls for.
pub(crate) fn unexpected(_: Answer) -> Error {
    Error::protocol("its answer does not fit the question")
}
