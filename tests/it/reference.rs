//! Keeps the manual true to the code.

use std::{fmt::Write, path::Path};

use clap::Command;
use nacelle_broker::{cli, command::Commands, config::Settings, modules};

const PREFACE: &str = "# Commands

<!-- Generated from the declarations: UPDATE_DOCS=1 cargo test reference -->

Every command takes `--home DIR` and `--json`, which prints just the data, with snake_case keys and
RFC 3339 times. An ID can also be given as `--id`, and an agent by its id or folder. Errors go to
standard error. The exit code is 0, 1 for a failure, or 2 for bad usage.
";

fn page(name: &str) -> std::path::PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("docs").join(name)
}

fn describe(command: &Command, path: &str, text: &mut String) {
    if command.has_subcommands() {
        if path.split(' ').count() > 1 {
            writeln!(text, "\n## `{path}`\n\n{}.", command.get_about().unwrap()).unwrap();
        }
        return command
            .get_subcommands()
            .for_each(|child| describe(child, &format!("{path} {}", child.get_name()), text));
    }
    let level = if path.split(' ').count() > 2 { "###" } else { "##" };
    let example = command.get_after_help().unwrap().to_string().replace("Example:\n  ", "");
    writeln!(text, "\n{level} `{path}`\n\n{}.\n\n```sh\n{example}\n```", command.get_about().unwrap())
        .unwrap();
    for (number, arg) in command.get_arguments().enumerate() {
        let name = arg.get_long().map_or(arg.get_id().as_str().to_uppercase(), |long| format!("--{long}"));
        let values = arg.get_possible_values().into_iter().map(|value| value.get_name().to_owned());
        let values: Vec<_> = values.filter(|_| arg.get_action().takes_values()).take(8).collect();
        let notes = [
            arg.is_required_set().then(|| "required".to_owned()),
            (!values.is_empty())
                .then(|| if values[0] == "y" { "true or false".into() } else { values.join(", ") }),
            arg.get_help().map(|help| help.to_string().replace('<', "\\<")),
        ];
        let notes: Vec<_> = notes.into_iter().flatten().collect();
        let (gap, colon) = (if number == 0 { "\n" } else { "" }, if notes.is_empty() { "" } else { ": " });
        writeln!(text, "{gap}- `{name}`{colon}{}", notes.join("; ")).unwrap();
    }
}

#[test]
fn the_command_reference_is_current() {
    let mut text = PREFACE.to_owned();
    describe(&cli::tree(&Commands::of(&modules::all())), "ncl", &mut text);
    if std::env::var_os("UPDATE_DOCS").is_some() {
        std::fs::write(page("cli.md"), &text).unwrap();
    }
    assert!(
        std::fs::read_to_string(page("cli.md")).unwrap() == text,
        "run: UPDATE_DOCS=1 cargo test reference"
    );
}

#[test]
fn the_documented_defaults_are_the_real_ones() {
    let shown = |text: &str| format!("{:?}", Settings::parse(text).unwrap());
    for (name, rest) in [("settings.md", "[http]"), ("sandboxes.md", "")] {
        let text = std::fs::read_to_string(page(name)).unwrap();
        assert_eq!(
            shown(text.split("```toml").nth(1).unwrap().split("```").next().unwrap()),
            shown(rest),
            "{name}"
        );
    }
}
