//! The `ncl` command line. Exit 0, 1 for a failure, 2 for bad usage.

mod chat;
mod client;
mod init;
mod output;
mod serve;
mod tree;

use std::{
    io::{IsTerminal, Read},
    path::{Path, PathBuf},
    process::ExitCode,
};

use clap::{ArgMatches, FromArgMatches};
use nacelle_actors::home::Home;
use nacelle_schema::{
    Code, Result,
    link::{MAX_FRAME, SANDBOX_SOCKET_ENV},
    refuse,
};
use serde_json::{Value, json};
use tracing::level_filters::LevelFilter;

use self::client::Client;
pub use self::tree::tree;
use crate::{
    broker::Mode,
    command::{Commands, Verb},
    modules,
};

/// The commands that are more than one call to a broker.
#[derive(clap::Subcommand)]
enum Local {
    /// Create a home with one agent, without asking. Safe to repeat
    #[command(after_help = "Example:\n  ncl init --runtime builtin --timezone Europe/Berlin")]
    Init(init::Init),
    /// Talk to an agent: one reply for TEXT or piped input, else a conversation
    #[command(after_help = "Example:\n  ncl chat 'What is in my workspace?'")]
    Chat(chat::Chat),
    /// Run the broker in the foreground, until SIGTERM or Ctrl-C
    #[command(after_help = "Example:\n  NCL_LOG=debug ncl serve")]
    Serve(serve::Serve),
    /// Inside a sandbox: run one of the agent's tools, or list them
    #[command(after_help = "Example:\n  ncl tool send_message '{\"text\": \"The build is done.\"}'")]
    Tool {
        name: Option<String>,
        /// Its arguments
        #[arg(value_name = "JSON")]
        input: Option<String>,
    },
}

pub fn main() -> ExitCode {
    let commands = Commands::of(&modules::all());
    let matches = tree(&commands).get_matches_from(tree::with_id_as_positional(std::env::args_os()));
    let system = actix_rt::System::new();
    let code = system.block_on(run(&commands, &matches)).unwrap_or_else(|error| {
        eprintln!("ncl: {}", output::printable(&error.message));
        ExitCode::from(if error.code == Code::Usage { 2 } else { 1 })
    });
    // Dropping it would wait for threads that a stopped broker no longer needs.
    std::mem::forget(system);
    code
}

async fn run(commands: &Commands, matches: &ArgMatches) -> Result<ExitCode> {
    let (path, leaf) = tree::leaf(matches);
    let json = leaf.get_flag("json");
    let home = || home(leaf.get_one::<PathBuf>("home").map(PathBuf::as_path));
    let sandbox = std::env::var_os(SANDBOX_SOCKET_ENV).map(PathBuf::from);
    log(if path == "serve" { LevelFilter::INFO } else { LevelFilter::ERROR })?;
    match (Local::from_arg_matches(matches), sandbox) {
        (Ok(Local::Tool { name, input }), Some(socket)) => {
            let input = serde_json::from_str::<Value>(input.as_deref().unwrap_or("{}"));
            let input = input.map_err(|error| {
                Code::Usage.because(format!("the tool's arguments are not JSON: {error}"))
            })?;
            let data = Client::at(socket).call("tool", json!({ "name": name, "input": input })).await?;
            output::print(&data, &[], json)?;
        }
        (Ok(Local::Tool { .. }), None) => refuse!(
            Usage,
            "`ncl tool` works inside a sandbox: try `ncl chat '!ncl tool'` with provider basic"
        ),
        (Ok(_), Some(_)) => {
            refuse!(Forbidden, "`ncl {path}` is the operator's alone, and does not work inside a sandbox")
        }
        (Ok(Local::Init(init)), None) => init.run(&home()?, json).await?,
        (Ok(Local::Serve(serve)), None) => serve.run(home()?).await?,
        (Ok(Local::Chat(chat)), None) => return chat.run(home()?, json).await,
        (Err(_), Some(socket)) => {
            call(async { Ok(Client::at(socket)) }, commands.find(&path)?, leaf, json).await?
        }
        (Err(_), None) if path == "status" => {
            let status = Client::of_running(&home()?)?.call(&path, Value::Null).await?;
            if json {
                output::print(&status, &[], true)
            } else {
                output::status(&serde_json::from_value(status)?)
            }?;
        }
        (Err(_), None) => {
            let verb = commands.find(&path)?;
            match verb.standalone {
                // Such a verb also works where no home can be named.
                Some(run) => {
                    output::print(&run(home().ok().as_ref(), (verb.parse)(leaf)?)?, verb.columns, json)?
                }
                None => call(Client::open(&home()?, Mode::OneCommand), verb, leaf, json).await?,
            }
        }
    }
    Ok(ExitCode::SUCCESS)
}

async fn call(
    client: impl Future<Output = Result<Client>>,
    verb: &Verb,
    matches: &ArgMatches,
    json: bool,
) -> Result<()> {
    let mut args = (verb.parse)(matches)?;
    if let Some(argument) = verb.piped {
        if std::io::stdin().is_terminal() {
            refuse!(Usage, "give the {argument} on standard input: ncl {} {}", verb.path, verb.example);
        }
        args[argument] = std::io::read_to_string(std::io::stdin().take(MAX_FRAME as u64))?.into();
    }
    // Only now, since a broker started for this command holds the home's lock.
    let client = client.await?;
    let data = client.call(verb.path, args).await;
    let note = verb.offline_note.filter(|_| client.runs_its_own());
    client.close().await;
    output::print(&data?, verb.columns, json)?;
    note.inspect(|note| eprintln!("No broker is running. {note}"));
    Ok(())
}

fn home(flag: Option<&Path>) -> Result<Home> {
    let path = flag.map(Path::to_owned).or_else(|| Some(dirs::data_dir()?.join("nacelle")));
    let path =
        path.ok_or_else(|| Code::Usage.because("this user has no data folder: give --home or set NCL_HOME"))?;
    Ok(Home::at(&path)?)
}

/// Libraries stay at `warn`, since their detailed logs can hold addresses and headers with secrets.
fn log(default: LevelFilter) -> Result<()> {
    use tracing_subscriber::{filter::Targets, prelude::*};
    let level = std::env::var("NCL_LOG").map_or(Ok(default), |level| level.parse());
    let level =
        level.map_err(|_| Code::Usage.because("NCL_LOG must be off, error, warn, info, debug or trace"))?;
    let format = tracing_subscriber::fmt::layer()
        .with_writer(std::io::stderr)
        .with_ansi(std::io::stderr().is_terminal());
    let targets = Targets::new().with_target("nacelle", level).with_default(level.min(LevelFilter::WARN));
    tracing_subscriber::registry().with(format.with_target(false)).with(targets).init();
    Ok(())
}
