use std::process::ExitCode;

fn main() -> ExitCode {
    let args: Vec<String> = std::env::args_os().map(|arg| arg.to_string_lossy().into_owned()).collect();
    // These two run inside or around a sandbox, before any thread exists.
    match args.get(1).map(String::as_str) {
        Some("runner") => nacelle_agent_runner::main(&args[2..]),
        Some("sandbox") => nacelle_broker::runtimes::launcher_main(&args[2..]),
        _ => nacelle_broker::cli::main(),
    }
}
