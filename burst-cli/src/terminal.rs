//! What reaches the terminal.

use std::io::{self, Write};

/// Writes the one line that a failure gets.
pub fn complain(error: &anyhow::Error) {
    let _ = writeln!(io::stderr(), "burst: {}", printable(&format!("{error:#}")));
}

/// Escapes whatever a terminal would act on, in text from a file or a server.
pub fn printable(text: &str) -> String {
    let mut shown = String::new();
    for character in text.chars() {
        match character {
            '"' | '\'' | '\\' => shown.push(character),
            _ => shown.extend(character.escape_debug()),
        }
    }
    shown
}
