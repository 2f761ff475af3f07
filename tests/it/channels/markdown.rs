//! Rendering and splitting, for every dialect.

use nacelle_actors::policy::split::{Limit, parts};
use nacelle_broker::channels::markdown::{
    Dialect::{self, *},
    render,
};
use unicode_segmentation::UnicodeSegmentation;

use super::{fake::public_file, readers::read};

const DIALECTS: [Dialect; 7] = [TelegramHtml, Slack, Discord, MatrixHtml, WhatsApp, GitHub, Plain];

/// The words that a browser shows of the specification's own HTML.
fn words_of(html: &str) -> Vec<String> {
    let outside_tags = html.split('<').enumerate().map(|(index, piece)| match piece.split_once('>') {
        Some((_, text)) if index > 0 => text,
        _ => piece,
    });
    let text = outside_tags.collect::<Vec<_>>().join(" ");
    let text =
        ["&lt;", "&gt;", "&quot;", "&amp;"].iter().fold(text, |text, entity| text.replace(entity, " "));
    text.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty()).map(str::to_owned).collect()
}

#[test]
#[ignore = "needs ../shared"]
fn the_commonmark_examples_are_valid_and_keep_their_words_in_every_dialect() {
    let examples = public_file("commonmark-spec-0.31.2.json");
    assert_eq!(examples.as_array().unwrap().len(), 652);
    let mut faults = Vec::new();
    for example in examples.as_array().unwrap() {
        let (markdown, words) =
            (example["markdown"].as_str().unwrap(), words_of(example["html"].as_str().unwrap()));
        for dialect in DIALECTS {
            let rendered = render(markdown, dialect);
            let checked = read(dialect, &rendered).and_then(|shown| {
                let after = |rest, word: &String| {
                    str::split_once(rest, word).map(|(_, rest)| rest).ok_or(format!("{word} is lost"))
                };
                words.iter().try_fold(shown.as_str(), after)?;
                if shown.trim().is_empty() { Err("it is blank".to_owned()) } else { Ok(()) }
            });
            faults.extend(checked.err().map(|fault| {
                format!("{} {dialect:?}: {fault}: {markdown:?} → {rendered:?}", example["example"])
            }));
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

fn random_text(random: &mut fastrand::Rng, pieces: &[&str], most: usize) -> String {
    (0..random.usize(1..most)).map(|_| pieces[random.usize(..pieces.len())]).collect()
}

#[test]
fn any_jumble_of_marks_renders_as_valid_markup() {
    let pieces = "a|b |\n|\n\n|*|**|_|~~|`|``|```|\n```\n|> |- |1. |# |[|](https://x.test)|](!here)|<|>|&|<b>|\\|@team |界|    |&#10;";
    let (mut random, pieces) = (fastrand::Rng::with_seed(6), Vec::from_iter(pieces.split('|')));
    for _ in 0..1500 {
        let text = random_text(&mut random, &pieces, 24);
        for dialect in DIALECTS {
            let rendered = render(&text, dialect);
            read(dialect, &rendered)
                .unwrap_or_else(|fault| panic!("{dialect:?}: {fault}: {text:?} → {rendered:?}"));
        }
    }
}

#[test]
fn deep_nesting_keeps_its_words() {
    for text in
        [">".repeat(4000) + "deep", "- ".repeat(2000) + "deep", format!("{0}deep{0}", "*".repeat(2000))]
    {
        for dialect in DIALECTS {
            assert!(read(dialect, &render(&text, dialect)).unwrap().contains("deep"), "{dialect:?}");
        }
    }
}

#[test]
fn parts_fit_once_rendered_and_cut_no_grapheme() {
    let pieces = [
        "word ",
        "<&>",
        "**b** ",
        "_",
        "\n",
        "\n\n",
        "- ",
        "界",
        "🙂",
        "👩‍👩‍👧",
        "🇩🇪",
        "e\u{301}",
        "[a](https://x.test) ",
    ];
    let mut random = fastrand::Rng::with_seed(6);
    for round in 0..140 {
        let (text, max) = (random_text(&mut random, &pieces, 900), random.usize(600..1000));
        let (dialect, limit) =
            (DIALECTS[round % 7], [Limit::Bytes, Limit::Chars, Limit::Utf16][round % 3](max));
        let size = |part: &str| limit.measure(&render(part, dialect));
        let parts: Vec<_> = parts(&text, limit, size).collect();
        assert!(parts.iter().all(|part| size(part) <= max), "{dialect:?} {limit:?} {text:?}");
        assert!(parts.iter().flat_map(|part| part.graphemes(true)).eq(text.graphemes(true)), "{text:?}");
    }
}
