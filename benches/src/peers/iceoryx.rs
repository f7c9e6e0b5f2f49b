//! The echo exchange over iceoryx2's zero-copy request-response.
#![allow(unsafe_code)]

use std::hint::spin_loop;
use std::mem::MaybeUninit;

use anyhow::{Context, Result};
use iceoryx2::port::client::Client;
use iceoryx2::port::listener::Listener;
use iceoryx2::port::notifier::Notifier;
use iceoryx2::prelude::*;
use iceoryx2::service::port_factory::request_response::PortFactory;

use super::{Address, Peer};
use crate::work::{add_one, check, fill};

type Ipc = ipc::Service;

/// What either side needs besides its port.
struct Side {
    service: PortFactory<Ipc, [u32], (), [u32], ()>,
    events: Option<(Listener<Ipc>, Notifier<Ipc>)>,
    _node: Node<Ipc>,
}

impl Side {
    fn new(address: &Address, listens_to: &str, notifies: &str) -> Result<Self> {
        set_log_level(LogLevel::Error);
        let folder =
            address.path.parent().and_then(|folder| folder.file_name()).context("no folder")?;
        let name = |part: &str| ServiceName::new(&format!("{}/{part}", folder.display()));
        let node = NodeBuilder::new()
            .signal_handling_mode(SignalHandlingMode::Disabled)
            .create::<Ipc>()?;
        let service = node.service_builder(&name("echo")?).request_response::<[u32], [u32]>();
        let service = service.max_clients(1).max_servers(1).open_or_create()?;
        let event = |part| anyhow::Ok(node.service_builder(&name(part)?).event().open_or_create()?);
        let events = match address.peer {
            Peer::IceoryxEvents => Some((
                event(listens_to)?.listener_builder().create()?,
                event(notifies)?.notifier_builder().create()?,
            )),
            _ => None,
        };
        Ok(Self { service, events, _node: node })
    }

    fn notify(&self) -> Result<()> {
        self.events.iter().try_for_each(|(_, notifier)| Ok(notifier.notify().map(drop)?))
    }

    fn wait<T>(&self, receive: impl Fn() -> Result<Option<T>>) -> Result<T> {
        loop {
            match &self.events {
                Some((listener, _)) => drop(listener.blocking_wait(|_| ())),
                None => spin_loop(),
            }
            if let Some(received) = receive()? {
                return Ok(received);
            }
        }
    }
}

/// Spares iceoryx2 the zeroing that its safe loan does.
fn as_words(loan: &mut [MaybeUninit<u32>]) -> &mut [u32] {
    // SAFETY: a loan is mapped shared memory, whose bytes all have values, and any are a valid `u32`.
    unsafe { loan.assume_init_mut() }
}

pub struct Caller {
    client: Client<Ipc, [u32], (), [u32], ()>,
    side: Side,
    words: usize,
}

impl Caller {
    pub fn connect(address: &Address) -> Result<Self> {
        let side = Side::new(address, "replied", "requested")?;
        let client = side.service.client_builder().initial_max_slice_len(address.words).create()?;
        Ok(Self { client, side, words: address.words })
    }
}

impl super::Caller for Caller {
    fn call(&mut self, value: u32) -> Result<()> {
        let mut request = self.client.loan_slice_uninit(self.words)?;
        fill(as_words(request.payload_mut()), value);
        // SAFETY: every word was just written.
        let pending = unsafe { request.assume_init() }.send()?;
        self.side.notify()?;
        check(self.side.wait(|| Ok(pending.receive()?))?.payload(), value)
    }
}

pub fn serve(address: &Address, ready: impl FnOnce() -> Result<()>) -> Result<()> {
    let side = Side::new(address, "requested", "replied")?;
    let server = side.service.server_builder().initial_max_slice_len(address.words).create()?;
    ready()?;
    loop {
        let request = side.wait(|| Ok(server.receive()?))?;
        let mut response = request.loan_slice_uninit(address.words)?;
        add_one(request.payload().into(), as_words(response.payload_mut()).into());
        // SAFETY: every word was just written.
        unsafe { response.assume_init() }.send()?;
        side.notify()?;
    }
}
