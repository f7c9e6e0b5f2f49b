//! Lifts the `data` arrays out of a request's JSON, so that their elements are read only once.

use memchr::{memchr2, memchr3};

/// JSON in which every array under the key `data` is empty.
pub struct Skeleton<'a> {
    pub json: String,
    /// Where each such array is in `json`, and what it was. Their brackets are balanced.
    arrays: Vec<(usize, &'a str)>,
}

impl<'a> Skeleton<'a> {
    /// Text that is not JSON may be taken apart anyhow; one of the parts is then malformed too.
    pub fn of(text: &'a str) -> Self {
        let (mut json, mut arrays) = (String::with_capacity(text.len().min(1024)), Vec::new());
        let (mut copied, mut at) = (0, 0);
        while let Some(start) = text[at..].find('"').map(|offset| at + offset) {
            let Some(end) = string_end(text.as_bytes(), start) else { break };
            at = end;
            if &text[start..end] == "\"data\""
                && let Some(value) = text[end..].trim_ascii_start().strip_prefix(':')
                && let value = value.trim_ascii_start()
                && value.starts_with('[')
            {
                let Some(len) = array_len(value.as_bytes()) else { break };
                json.push_str(&text[copied..text.len() - value.len()]);
                arrays.push((json.len(), &value[..len]));
                json.push_str("[]");
                at = text.len() - value.len() + len;
                copied = at;
            }
        }
        json.push_str(&text[copied..]);
        Self { json, arrays }
    }

    /// What a value within `json` stands for.
    pub fn restore(&self, value: &'a str) -> &'a str {
        let offset = value.as_ptr().addr().wrapping_sub(self.json.as_ptr().addr());
        let found = self.arrays.binary_search_by_key(&offset, |(offset, _)| *offset);
        found.map_or(value, |index| self.arrays[index].1)
    }
}

/// Just past the string whose opening quote is at `start`.
fn string_end(bytes: &[u8], start: usize) -> Option<usize> {
    let mut at = start + 1;
    loop {
        at += memchr2(b'"', b'\\', bytes.get(at..)?)?;
        if bytes[at] == b'"' {
            return Some(at + 1);
        }
        at += 2;
    }
}

fn array_len(bytes: &[u8]) -> Option<usize> {
    let (mut depth, mut at) = (1usize, 1);
    while depth > 0 {
        at += memchr3(b'[', b']', b'"', &bytes[at..])?;
        (depth, at) = match bytes[at] {
            b'[' => (depth + 1, at + 1),
            b']' => (depth - 1, at + 1),
            _ => (depth, string_end(bytes, at)?),
        };
    }
    Some(at)
}
