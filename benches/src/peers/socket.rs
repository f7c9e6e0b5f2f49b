//! The echo exchange over a Unix stream socket.

use std::io::{Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};

use anyhow::Result;
use bytemuck::{cast_slice, cast_slice_mut};

use super::{Address, Caller};
use crate::work::{add_one, check, fill};

pub struct Client {
    socket: UnixStream,
    words: Vec<u32>,
}

impl Client {
    pub fn connect(address: &Address) -> Result<Self> {
        Ok(Self { socket: UnixStream::connect(&address.path)?, words: vec![0; address.words] })
    }
}

impl Caller for Client {
    fn call(&mut self, value: u32) -> Result<()> {
        fill(&mut self.words, value);
        self.socket.write_all(cast_slice(&self.words))?;
        self.socket.read_exact(cast_slice_mut(&mut self.words))?;
        check(&self.words, value)
    }
}

pub fn serve(address: &Address, ready: impl FnOnce() -> Result<()>) -> Result<()> {
    let listener = UnixListener::bind(&address.path)?;
    ready()?;
    for socket in listener.incoming() {
        let (mut socket, mut input, mut output) =
            (socket?, vec![0; address.words], vec![0; address.words]);
        std::thread::spawn(move || -> Result<()> {
            loop {
                socket.read_exact(cast_slice_mut(&mut input))?;
                add_one(input[..].into(), (&mut output[..]).into());
                socket.write_all(cast_slice(&output))?;
            }
        });
    }
    Ok(())
}
