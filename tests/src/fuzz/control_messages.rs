//! Any bytes as control messages: decoded as either side's, and sent to a server.

use std::os::fd::AsFd;

use burst_fmq::Mapping;
use burst_protocol::control::{ClientMessage, Question, ServerMessage, decode, encode};

/// Panics if that does not hold for these bytes.
pub fn check(bytes: &[u8]) {
    // Compared as bytes, because a NaN does not equal itself.
    if let Ok(encoded) = decode::<ServerMessage>(bytes).map(|message| encode(&message)) {
        assert_eq!(encode(&decode::<ServerMessage>(&encoded).unwrap()), encoded);
    }
    let parts = bytes.split(|&byte| byte == b'|');
    let Ok(messages) = parts.map(decode).collect::<Result<Vec<ClientMessage>, _>>() else { return };
    super::as_client(|mut peer| {
        let model = peer.open("add_one_to_any");
        let _rings = peer.open_burst(model, [8; 2]);
        for message in messages {
            let files = [(); 2].map(|()| Mapping::create(4096).unwrap().1);
            let files = files.each_ref().map(AsFd::as_fd);
            match message {
                ClientMessage::Ask(_, question) => drop(peer.ask(question, &files).unwrap()),
                other => peer.send(&other, &files),
            }
        }
        peer.ask(Question::Report, &[]).unwrap().unwrap();
    });
}
