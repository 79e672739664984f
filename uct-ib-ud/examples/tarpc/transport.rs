//! All the glue that tarpc needs: one bincode value in each message.

use std::future::ready;
use std::io;

use bincode::{DefaultOptions, Options};
use bytes::Bytes;
use futures::{Sink, SinkExt, Stream, StreamExt};
use serde::Serialize;
use serde::de::DeserializeOwned;
use uct_ib_ud::asynchronous::AsyncEp;
use uct_ib_ud::{AmId, Buf};

pub fn over<In: DeserializeOwned, Out: Serialize>(
    ep: AsyncEp,
) -> impl Stream<Item = io::Result<In>> + Sink<Out, Error = io::Error> {
    ep.into_channel(AmId::new(0))
        .sink_map_err(io::Error::other)
        .with(|value: Out| ready(encode(&value)))
        .map(|message| decode(&message.map_err(io::Error::other)?))
}

fn encode(value: &impl Serialize) -> io::Result<Buf> {
    let bytes = DefaultOptions::new().serialize(value).map_err(io::Error::other)?;
    Ok(Bytes::from(bytes).into())
}

fn decode<T: DeserializeOwned>(message: &[u8]) -> io::Result<T> {
    DefaultOptions::new().deserialize(message).map_err(io::Error::other)
}
