//! Answers `ncl` inside the sandbox: tools here, and everything else through the broker.

use std::sync::Arc;

use futures_util::StreamExt;
use nacelle_schema::{
    Result,
    db::Durability,
    link::{self, Frames},
    socket::{Request, Response},
};
use serde_json::Value;
use tokio::{io::AsyncWriteExt, net::UnixStream};
use tokio_util::codec::FramedRead;
use uuid::Uuid;

use crate::{journal::Step, runner::Runner, tools};

pub async fn converse(runner: Arc<Runner>, mut stream: UnixStream) {
    let (reader, mut writer) = stream.split();
    let mut requests = FramedRead::new(reader, Frames::<Request>::up_to(link::MAX_FRAME));
    while let Some(request) = requests.next().await {
        let response = match request {
            Ok(request) => Response::new(request.id.clone(), handle(&runner, request).await),
            Err(error) => Response::new(Value::Null, Err(error)),
        };
        if writer.write_all(&link::encode(&response)).await.is_err() {
            // The caller has gone, and nobody else wants its answer.
            return;
        }
    }
}

async fn handle(runner: &Runner, mut request: Request) -> Result<Value> {
    let turn = runner.turn()?;
    if request.command == "tool" {
        return tools::for_script(&turn, &request.args).await;
    }
    // A call that a runner before this one made for the same row keeps its id, so that an agent
    // which repeats it, not knowing the outcome, has it take effect once.
    let (row, step) = (turn.answers(), Step::Call(&request.command, &request.args));
    let id = runner.journal.write(Durability::PowerLoss, |store| {
        let earlier = store.marked::<(Uuid, Uuid)>(row, &step)?.filter(|(by, _)| *by != runner.id);
        let id = earlier.map_or_else(Uuid::new_v4, |(_, id)| id);
        store.mark(row, &step, &(runner.id, id)).map(|()| id)
    })?;
    (request.id, request.answers) = (id.to_string().into(), Some(row));
    runner.link.call(&request).await
}
