//! Protobuf's encoding, by field number.
//!
//! The messages in `proto` would not do. They leave out a field that is 0, which ONNX takes for an
//! absent attribute, and they must hold all the weights at once.

use prost::encoding::{WireType, encode_key, encode_varint};

/// The start of an encoded message.
#[derive(Default)]
pub(super) struct Message(pub Vec<u8>);

impl Message {
    pub fn int(mut self, field: u32, value: i64) -> Self {
        encode_key(field, WireType::Varint, &mut self.0);
        encode_varint(value as u64, &mut self.0);
        self
    }

    pub fn ints(self, field: u32, values: impl IntoIterator<Item = i64>) -> Self {
        values.into_iter().fold(self, |message, value| message.int(field, value))
    }

    pub fn float(mut self, field: u32, value: f32) -> Self {
        encode_key(field, WireType::ThirtyTwoBit, &mut self.0);
        self.0.extend(value.to_le_bytes());
        self
    }

    /// Starts a field whose `len` bytes the caller writes next.
    pub fn announce(mut self, field: u32, len: usize) -> Self {
        encode_key(field, WireType::LengthDelimited, &mut self.0);
        encode_varint(len as u64, &mut self.0);
        self
    }

    /// Adds a string, some bytes or another message.
    pub fn with(self, field: u32, value: impl AsRef<[u8]>) -> Self {
        let mut message = self.announce(field, value.as_ref().len());
        message.0.extend_from_slice(value.as_ref());
        message
    }

    pub fn each(self, field: u32, values: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Self {
        values.into_iter().fold(self, |message, value| message.with(field, value))
    }
}

impl AsRef<[u8]> for Message {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

pub(super) fn message() -> Message {
    Message::default()
}

/// A `StringStringEntryProto`.
pub(super) fn entry(key: &str, value: &str) -> Message {
    message().with(1, key).with(2, value)
}
