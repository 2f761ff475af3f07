//! Full-text search over memory files and the conversation.

use std::collections::HashMap;

use nacelle_schema::{Result, db::Sql};

use super::Store;

/// In characters. A hit shows its whole passage.
const PASSAGE: usize = 800;
const MAX_TERMS: usize = 64;
/// Entries indexed in one transaction, so that a long history does not starve the heartbeat.
const BATCH: usize = 200;

pub struct Hit {
    /// Empty for the conversation.
    pub file: String,
    pub text: String,
}

impl Store<'_> {
    /// Each indexed file's stamp.
    pub fn indexed_files(&self) -> Result<HashMap<String, String>> {
        let sql = "SELECT DISTINCT file, stamp FROM passages WHERE file != ''";
        Ok(self.0.rows(sql, [], |row| <(String, String)>::try_from(row))?.into_iter().collect())
    }

    pub fn unindex_file(&self, file: &str) -> Result<()> {
        self.0.run("DELETE FROM passages WHERE file = ?", [file]).map(drop)
    }

    pub fn index(&self, file: &str, stamp: &str, text: &str) -> Result<()> {
        for passage in passages(text) {
            self.0.run(
                "INSERT INTO passages VALUES (?, ?, ?, ?)",
                [&spaced(&passage), &passage, file, stamp],
            )?;
        }
        Ok(())
    }

    /// Indexes some of the finished turns, and says whether more may be left.
    pub fn index_conversation(&self) -> Result<bool> {
        let entries = self.entries(&format!("WHERE NOT indexed AND owners = '[]' LIMIT {BATCH}"))?;
        for entry in &entries {
            self.index("", "", &entry.item.spoken())?;
            self.0.run("UPDATE entries SET indexed = 1 WHERE id = ?", [entry.id])?;
        }
        Ok(entries.len() == BATCH)
    }

    /// The passages with the most, and the rarest, of the query's words come first.
    pub fn search(&self, query: &str, limit: usize) -> Result<Vec<Hit>> {
        let terms = terms(query);
        if terms.is_empty() {
            return Ok(Vec::new());
        }
        let sql = "SELECT file, text FROM passages WHERE passages MATCH ? ORDER BY rank LIMIT ?";
        self.0.rows(sql, (terms.join(" OR "), limit), |row| Ok(Hit { file: row.get(0)?, text: row.get(1)? }))
    }
}

/// Whole lines where they fit.
fn passages(text: &str) -> Vec<String> {
    let (mut passages, mut current) = (Vec::new(), Vec::<char>::new());
    for line in text.lines().filter(|line| !line.trim().is_empty()) {
        for piece in line.chars().collect::<Vec<_>>().chunks(PASSAGE) {
            if current.len() + piece.len() > PASSAGE + PASSAGE / 4 {
                passages.push(current.drain(..).collect());
            }
            current.extend(piece.iter().chain(&['\n']));
        }
    }
    passages.extend((!current.is_empty()).then(|| current.into_iter().collect()));
    passages
}

/// Kana, Han and Hangul, whose words are not set apart by spaces or carry their particles with them.
fn is_unspaced(c: char) -> bool {
    matches!(c, '\u{3040}'..='\u{30ff}' | '\u{3400}'..='\u{9fff}' | '\u{ac00}'..='\u{d7af}' | '\u{f900}'..='\u{faff}')
        || matches!(c, '\u{20000}'..='\u{3ffff}')
}

/// Makes each such character a token of its own.
fn spaced(text: &str) -> String {
    text.chars()
        .flat_map(|c| if is_unspaced(c) { [Some(' '), Some(c), Some(' ')] } else { [Some(c), None, None] })
        .flatten()
        .collect()
}

/// Quoted, so that nothing in a query is syntax. Unspaced text is searched by its adjacent pairs.
fn terms(query: &str) -> Vec<String> {
    let mut terms = Vec::new();
    for word in query.split(|c: char| !c.is_alphanumeric()) {
        for run in word.chars().collect::<Vec<_>>().chunk_by(|a, b| is_unspaced(*a) == is_unspaced(*b)) {
            let width = if is_unspaced(run[0]) { run.len().min(2) } else { run.len() };
            terms.extend(run.windows(width).map(|term| format!("\"{}\"", spaced(&String::from_iter(term)))));
        }
    }
    terms.truncate(MAX_TERMS);
    terms
}

#[cfg(test)]
mod tests {
    use nacelle_schema::db::Durability;

    use crate::journal::Journal;

    #[test]
    fn english_and_chinese_words_are_found_and_no_query_is_syntax() {
        let dir = tempfile::tempdir().unwrap();
        let journal = Journal::open(dir.path()).unwrap();
        let notes = [
            ("en", "Ann is running the Zürich office"),
            ("zh", "王芳下周去北京开会用Zoom"),
            ("other", "京都在北边"),
        ];
        for (file, text) in notes {
            journal.write(Durability::Crash, |store| store.index(file, "", text)).unwrap();
        }
        let check = |query: &str, expected: &[&str]| {
            let hits = journal.read(|store| store.search(query, 9)).unwrap();
            assert_eq!(hits.iter().map(|hit| hit.file.as_str()).collect::<Vec<_>>(), expected, "{query}");
        };
        check("who runs zurich?", &["en"]);
        check("北京", &["zh"]);
        check("谁要去北京", &["zh"]);
        check("芳", &["zh"]);
        check("zoom", &["zh"]);
        check("\"office* NEAR( -x: ^", &["en"]);
        check("\"'()", &[]);
    }
}
