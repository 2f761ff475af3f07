//! Measures the release binary through its real interfaces, with durability and sandboxing on, and
//! prints each figure beside its target. `cargo bench -- WORD` runs the parts whose names have WORD.

#[path = "../../tests/it"]
#[allow(dead_code, unused_imports, reason = "the tests use the rest")]
mod tests {
    pub mod harness;
    pub mod model;
    pub mod site;
}

mod client;
mod floors;
mod footprint;
mod gateway;
mod latency;
mod report;
mod scale;
mod tasks;
mod throughput;

use self::tests::{harness, model, site};

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let words: Vec<_> = std::env::args().skip(1).filter(|arg| !arg.starts_with('-')).collect();
    let floors = floors::measure();
    report::header(floors);
    macro_rules! run {
        ($($part:path),+ $(,)?) => {$(
            if words.is_empty() || words.iter().any(|word| stringify!($part).contains(word)) {
                $part(floors).await;
            }
        )+};
    }
    run![
        latency::builtin,
        latency::docker,
        latency::model,
        latency::commands,
        gateway::first_byte,
        gateway::bulk,
        throughput::intake,
        throughput::chatter,
        footprint::idle,
        footprint::crowd,
        scale::people,
        scale::sessions,
        scale::history,
        tasks::start,
        tasks::crowd,
    ];
}
