//! A gateway that numbers its events, replays them to a resumed session, and closes as Discord's does.

use std::sync::Arc;

use serde_json::{Value, json};
use tokio::net::TcpListener;

use super::server::{BOT, Server};
use crate::channels::sockets::{self, Line};

pub const MESSAGE_CONTENT: u64 = 1 << 15;

#[derive(Default)]
pub struct Gateway {
    pub line: Option<Line>,
    /// Its id, and all that it has been sent.
    pub session: Option<(String, Vec<Value>)>,
    /// The intents of each identify.
    pub identified: Vec<u64>,
    pub content_withheld: bool,
    pub heartbeat_millis: Option<u64>,
    /// Heartbeats get no answer until the next connection.
    pub deaf: bool,
    pub heartbeats: usize,
}

impl Gateway {
    /// Without a session the event is lost, as it is on Discord.
    pub fn dispatch(&mut self, name: &str, data: Value) {
        let Some((_, sent)) = &mut self.session else { return };
        let frame = json!({ "op": 0, "s": sent.len() + 1, "t": name, "d": data });
        self.line.iter().for_each(|line| line.send(&frame));
        sent.push(frame);
    }
}

pub fn serve(listener: TcpListener, own: Arc<Server>) {
    sockets::serve(listener, move |target, line| {
        let (server, mut gateway) = (own.clone(), own.gateway());
        (gateway.line, gateway.deaf) = (None, false);
        line.send(
            json!({ "op": 10, "d": { "heartbeat_interval": gateway.heartbeat_millis.unwrap_or(41_250) } }),
        );
        // The greeting hands it to the gateway, so that a test can cut it.
        let mut line = Some(line);
        move |frame: Value| match (frame["op"].as_u64(), line.take()) {
            (Some(1), waiting) => {
                let mut gateway = server.gateway();
                gateway.heartbeats += 1;
                let answered = waiting.iter().chain(&gateway.line).take(usize::from(!gateway.deaf));
                answered.for_each(|line| line.send(json!({ "op": 11 })));
                line = waiting;
            }
            (_, Some(line)) => greet(&server, &target, &frame, &line).unwrap_or_else(|code| line.close(code)),
            (_, None) => server.board.lock().violations.push(format!("after the greeting: {frame}")),
        }
    });
}

fn greet(server: &Server, target: &str, frame: &Value, line: &Line) -> Result<(), u16> {
    let (mut gateway, data) = (server.gateway(), &frame["d"]);
    let path = target.strip_suffix("?v=10&encoding=json").ok_or(4012u16)?;
    if data["token"] != server.token.as_str() {
        return Err(4004);
    }
    if frame["op"] == 2 && data["properties"]["os"].is_string() {
        let intents = data["intents"].as_u64().ok_or(4013u16)?;
        if gateway.content_withheld && intents & MESSAGE_CONTENT != 0 {
            return Err(4014);
        }
        let id = fastrand::u64(..).to_string();
        gateway.identified.push(intents);
        (gateway.session, gateway.line) = (Some((id.clone(), Vec::new())), Some(line.clone()));
        let address = format!("ws://{}/resume", server.gateway_address);
        gateway.dispatch(
            "READY",
            json!({ "session_id": id, "resume_gateway_url": address, "user": { "id": BOT } }),
        );
        return Ok(());
    }
    (frame["op"] == 6 && path == "/resume/").then_some(()).ok_or(4001u16)?;
    match gateway.session.as_ref().filter(|(id, _)| data["session_id"] == id.as_str()) {
        None => line.send(json!({ "op": 9, "d": false })),
        Some((_, sent)) => {
            let missed = sent.get(data["seq"].as_u64().ok_or(4007u16)? as usize..).ok_or(4007u16)?;
            missed.iter().for_each(|frame| line.send(frame));
            gateway.line = Some(line.clone());
            gateway.dispatch("RESUMED", json!({}));
        }
    }
    Ok(())
}
