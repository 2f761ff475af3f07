//! Showing a chat. A terminal gets rendered Markdown, with a live area below it for the text being
//! written and for what the agent is doing. A pipe gets the final text alone.

use std::{
    collections::HashSet,
    io::{IsTerminal, Write},
};

use nacelle_actors::adapter::Presence;
use nacelle_schema::{Code, Result, link::Activity};
use rustyline::ExternalPrinter;
use termimad::{CropWriter, FmtText, MadSkin, terminal_size};

use crate::{
    channels::{
        terminal::ChatEvent,
        transcript::{Entry, EntryFile},
    },
    cli::output::{self, printable},
};

const SPINNER: [char; 10] = ['⠋', '⠙', '⠹', '⠸', '⠼', '⠴', '⠦', '⠧', '⠇', '⠏'];

enum Style {
    Rendered(Box<MadSkin>),
    Plain,
    Collected(Vec<Entry>),
}

pub(super) struct Screen {
    style: Style,
    pub printer: Option<Box<dyn ExternalPrinter>>,
    pub at_prompt: bool,
    /// A turn and the follower can both bring an entry.
    shown: HashSet<i64>,
    draft: String,
    doing: Option<String>,
    live_lines: usize,
    frame: usize,
}

impl Screen {
    pub fn new(json: bool) -> Self {
        let style = match std::io::stdout().is_terminal() {
            _ if json => Style::Collected(Vec::new()),
            true => Style::Rendered(Box::default()),
            false => Style::Plain,
        };
        let (shown, draft) = Default::default();
        Self { style, printer: None, at_prompt: false, shown, draft, doing: None, live_lines: 0, frame: 0 }
    }

    pub fn show(&mut self, event: ChatEvent) -> Result<()> {
        match event {
            ChatEvent::Message(entry) if self.shown.insert(entry.cursor) => return self.message(*entry),
            ChatEvent::Message(_) | ChatEvent::Presence(Presence::Done | Presence::Working) => {}
            ChatEvent::Presence(Presence::Activity(Activity::Text(more))) => {
                self.draft += &more;
                self.doing = Some("writing".into());
            }
            ChatEvent::Presence(Presence::Activity(Activity::Thinking)) => {
                (self.draft, self.doing) = (String::new(), Some("thinking".into()))
            }
            ChatEvent::Presence(Presence::Activity(Activity::Tool { name, summary, .. })) => {
                self.doing = Some(format!("{name}: {summary}"))
            }
        }
        Ok(())
    }

    fn message(&mut self, entry: Entry) -> Result<()> {
        (self.draft, self.doing) = (String::new(), None);
        let text = match &mut self.style {
            Style::Collected(entries) => {
                entries.push(entry);
                return Ok(());
            }
            Style::Plain => return output::line(describe(&entry).trim_end_matches('\n')),
            Style::Rendered(skin) => render(skin, &describe(&entry)) + "\n",
        };
        match self.printer.as_mut().filter(|_| self.at_prompt) {
            Some(printer) => {
                printer.print(text).map_err(|error| Code::Unavailable.because(error.to_string()))
            }
            None => self.replace_live(&text, 0),
        }
    }

    /// The draft's last lines only: what has scrolled off the screen could not be erased.
    pub fn redraw(&mut self) -> Result<()> {
        let Style::Rendered(skin) = &self.style else { return Ok(()) };
        let (width, height) = terminal_size();
        let draft = render(skin, &self.draft);
        let mut lines: Vec<_> = draft.lines().rev().take(usize::from(height).saturating_sub(3)).collect();
        lines.reverse();
        self.frame += 1;
        let doing = printable(self.doing.as_deref().unwrap_or("working")).replace(['\n', '\t'], " ");
        let status = format!("{} {doing}", SPINNER[self.frame % SPINNER.len()]);
        let (status, _) =
            CropWriter::new(&mut Vec::new(), usize::from(width).saturating_sub(1)).cropped_str(&status);
        let status = format!("\x1b[2m{status}\x1b[0m");
        lines.push(&status);
        self.replace_live(&(lines.join("\n") + "\n"), lines.len())
    }

    pub fn end_turn(&mut self) -> Result<()> {
        (self.draft, self.doing) = (String::new(), None);
        self.replace_live("", 0)
    }

    pub fn take_collected(&mut self) -> Vec<Entry> {
        if let Style::Collected(entries) = &mut self.style { std::mem::take(entries) } else { Vec::new() }
    }

    fn replace_live(&mut self, text: &str, live_lines: usize) -> Result<()> {
        let mut stdout = std::io::stdout().lock();
        match std::mem::replace(&mut self.live_lines, live_lines) {
            0 => write!(stdout, "{text}")?,
            up => write!(stdout, "\x1b[{up}F\x1b[J{text}")?,
        }
        Ok(stdout.flush()?)
    }
}

fn render(skin: &MadSkin, markdown: &str) -> String {
    let width = usize::from(terminal_size().0).max(20) - 1;
    FmtText::from(skin, &printable(markdown).replace('\t', "    "), Some(width)).to_string()
}

fn describe(entry: &Entry) -> String {
    let edited = if entry.edits.is_some() { "(edited) " } else { "" };
    let files = entry.files.iter().filter_map(|file| match file {
        EntryFile::Saved { path, .. } => Some(format!("File: {}", path.display())),
        EntryFile::Base64 { .. } => None,
    });
    let lines = [format!("{edited}{}", entry.text)].into_iter().chain(entry.reaction.clone()).chain(files);
    lines.filter(|line| !line.is_empty()).collect::<Vec<_>>().join("\n")
}
