//! The tree of commands and flags, built from the declared verbs.

use std::{ffi::OsString, path::PathBuf};

use clap::{Arg, ArgAction, ArgMatches, Command, Subcommand, value_parser};

use super::Local;
use crate::command::Commands;

pub fn tree(commands: &Commands) -> Command {
    let home =
        Arg::new("home").long("home").value_name("DIR").env("NCL_HOME").value_parser(value_parser!(PathBuf));
    let json = Arg::new("json").long("json").action(ArgAction::SetTrue);
    let global = |arg: Arg, help: &'static str| arg.global(true).help(help).help_heading("Global options");
    let root = Local::augment_subcommands(Command::new("ncl"))
        .version(env!("CARGO_PKG_VERSION"))
        .about("Nacelle: a broker between chat platforms and AI agents in sandboxes")
        .after_help("Start with `ncl chat`. Wherever a command takes an ID, `--id ID` works too.")
        .arg(
            global(home, "The Nacelle home [default: nacelle in the user's data folder]")
                .hide_env_values(true),
        )
        .arg(global(json, "Print just the data, as JSON"));
    with_children(root, "", commands)
}

fn with_children(parent: Command, path: &str, commands: &Commands) -> Command {
    let name = |child: &'static str| {
        let (within, name) = child.rsplit_once(' ').unwrap_or(("", child));
        (within == path).then_some(name)
    };
    let verbs = commands.verbs.iter().filter_map(|verb| {
        let (command, about) = (Command::new(name(verb.path)?), verb.about?);
        let example = format!("Example:\n  ncl {} {}", verb.path, verb.example);
        let command = (verb.flags)(command).mut_args(any_case);
        Some(command.about(about).long_about(None).after_help(example.trim_end().to_owned()))
    });
    let resources = commands.resources.iter();
    let resources = resources.filter_map(|&(child, about)| {
        Some(with_children(Command::new(name(child)?).about(about), child, commands))
    });
    parent.subcommands(verbs).subcommands(resources).subcommand_required(true).arg_required_else_help(true)
}

/// The words of the command that was given, and its own flags.
pub(super) fn leaf(mut matches: &ArgMatches) -> (String, &ArgMatches) {
    let mut words = Vec::new();
    while let Some((word, inner)) = matches.subcommand() {
        words.push(word);
        matches = inner;
    }
    (words.join(" "), matches)
}

/// Moves `--id X` to the end as a positional, so that each verb declares its id once.
pub(super) fn with_id_as_positional(args: impl Iterator<Item = OsString>) -> Vec<OsString> {
    let mut args: Vec<_> = args.collect();
    let inline = |arg: &OsString| arg.to_str()?.strip_prefix("--id=").map(OsString::from);
    let at = args.iter().position(|arg| arg == "--" || arg == "--id" || inline(arg).is_some());
    let id = match at.filter(|_| !args.iter().any(|arg| arg == "--")) {
        Some(at) if args[at] != "--id" => inline(&args.remove(at)),
        Some(at) if at + 1 < args.len() => args.drain(at..at + 2).nth(1),
        _ => None,
    };
    args.extend(id.into_iter().flat_map(|id| ["--".into(), id]));
    args
}

fn any_case(arg: Arg) -> Arg {
    let has_value = arg.get_action().takes_values();
    arg.ignore_case(has_value)
}
