//! Slash commands. Text is read as a command here and nowhere else.

use nacelle_schema::message::AdminCommand;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Command {
    /// The broker answers.
    Help,
    /// An outside agent's own command, which must not reach it.
    Filtered,
    Stop,
    Admin(AdminCommand),
}

pub const HELP: &str = "Write to me, and an agent answers. `/stop` interrupts it.\n\n\
    For admins: `/clear` forgets the conversation, `/compact` summarises it, `/context` shows its size, \
    `/cost` shows spending, `/files` lists the workspace, and `/upload-trace` sends you the transcript.";

/// `None` for plain text and for any other slash command, which both pass.
pub fn parse(text: &str) -> Option<Command> {
    let word = text.trim_start().strip_prefix('/')?.split(|c: char| c.is_whitespace() || c == '@').next()?;
    match word.to_ascii_lowercase().as_str() {
        "start" | "help" => Some(Command::Help),
        "login" | "logout" | "doctor" | "config" | "remote-control" => Some(Command::Filtered),
        "stop" => Some(Command::Stop),
        other => AdminCommand::from_word(other).map(Command::Admin),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_command_is_its_whole_first_word() {
        let clear = Some(Command::Admin(AdminCommand::Clear));
        for (text, expected) in [
            ("/clear", clear),
            (" \n/CLEAR now", clear),
            ("/Clear@my_bot", clear),
            ("\u{a0}/clear\u{3000}x", clear),
            ("/start abc", Some(Command::Help)),
            ("/remote-control", Some(Command::Filtered)),
            ("/stop", Some(Command::Stop)),
            ("/clearly", None),
            ("/files/etc", None),
            ("/ clear", None),
            ("please /clear", None),
            ("/", None),
        ] {
            assert_eq!(parse(text), expected, "{text:?}");
        }
    }
}
