//! All that runs inside a sandbox: the journal, the prompt, the providers and the tools.
//!
//! One thread serves the link, the `ncl` socket, the proxy and one turn at a time. The process may
//! die at any instant: what must survive is in the [`journal`] before anyone else hears of it.

mod clip;
mod commands;
mod conversation;
mod gate;
mod journal;
mod link;
mod mailbox;
mod model;
mod process;
mod prompt;
mod providers;
mod proxy;
mod runner;
mod shell;
mod socket;
mod startup;
mod tools;
mod turn;

use std::process::ExitCode;

use nacelle_schema::{Result, refuse};

use crate::runner::Places;

/// `ncl runner [args…]`. Call it before any thread starts.
pub fn main(args: &[String]) -> ExitCode {
    match run(args) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("runner: {error}");
            ExitCode::FAILURE
        }
    }
}

fn run(args: &[String]) -> Result<()> {
    match args {
        [] => {
            let places = Places::of_sandbox();
            if !places.session.is_dir() {
                refuse!(Usage, "this command is for the broker to run inside a sandbox: try `ncl chat`");
            }
            let stdio = startup::take_stdio()?;
            block_on(async { mailbox::serve(stdio.into_stream()?, places).await })
        }
        [helper, socket] if helper == "mcp" => block_on(providers::run_bridge(socket)),
        _ => refuse!(Usage, "unknown arguments {args:?}: `ncl runner` takes none, or `mcp SOCKET`"),
    }
}

fn block_on(work: impl Future<Output = Result<()>>) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(work);
    // A blocked read must not keep a runner alive once its link has closed.
    runtime.shutdown_background();
    result
}
