//! Fetching a message's attachments and putting them in a session's inbox.

use std::{io::Cursor, time::Duration};

use bytes::Bytes;
use nacelle_schema::{Result, link::MAX_FILE};

use super::Inbound;
use crate::{
    Hub,
    adapter::{Class, Enclosure, Failure},
    channel::ChannelHandle,
    policy::retry::backoff,
    session::Address,
    store::{
        files::{NewFile, base_name},
        incoming::NewRow,
    },
};

/// One result per attachment of the event.
pub(super) type Downloads = Vec<Result<Bytes, Failure>>;

/// Adds the files to `row`, and returns the address of the very session that has them. A file that
/// cannot be had costs a note to the agent and to the sender, never the message.
pub(super) async fn attach(
    hub: &Hub,
    inbound: &Inbound,
    channel: &ChannelHandle,
    downloads: &mut Option<Downloads>,
    address: Address,
    row: &mut NewRow,
) -> Result<Address> {
    let mut missing = Vec::new();
    let fetch = async {
        let enclosures = &inbound.event.attachments;
        let downloads = match downloads {
            Some(downloads) => downloads,
            None => downloads.insert(download_all(channel, enclosures).await),
        };
        let mut fetched = Vec::new();
        for (Enclosure { name, media_type, .. }, download) in enclosures.iter().zip(downloads) {
            match download {
                Ok(bytes) => {
                    let bytes = Box::new(Cursor::new(bytes.clone()));
                    fetched.push(NewFile { name: name.clone(), media_type: media_type.clone(), bytes });
                }
                Err(why) => {
                    missing.push(format!("The attachment {:?} did not arrive: {why}.", base_name(name)))
                }
            }
        }
        Ok(fetched)
    };
    let address = hub.session(address).enclose(row, fetch).await?;
    if !missing.is_empty() {
        let note = missing.join(" ");
        row.message.text += &format!("\n[{note}]");
        if let Some(place) = row.origin.own_chat().filter(|_| row.trigger) {
            hub.answer(inbound, place.clone(), "attachment_missing", &note).await?;
        }
    }
    Ok(address)
}

/// All of one message's files are in memory together, so they share one limit.
async fn download_all(channel: &ChannelHandle, enclosures: &[Enclosure]) -> Downloads {
    let (mut downloads, mut room) = (Vec::new(), MAX_FILE);
    for enclosure in enclosures {
        downloads.push(download(channel, enclosure).await.and_then(|bytes| {
            let too_large =
                || Failure::permanent(format!("a message can carry {} MiB of files", MAX_FILE >> 20));
            room = room.checked_sub(bytes.len() as u64).ok_or_else(too_large)?;
            Ok(bytes)
        }));
    }
    downloads
}

async fn download(channel: &ChannelHandle, enclosure: &Enclosure) -> Result<Bytes, Failure> {
    for failures in 1..3 {
        match channel.fetch(enclosure.reference.clone()).await {
            Err(Failure { class: Class::Transient { .. }, .. }) => {
                tokio::time::sleep(backoff(Duration::from_millis(500), failures)).await;
            }
            result => return result,
        }
    }
    channel.fetch(enclosure.reference.clone()).await
}
