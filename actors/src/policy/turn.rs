//! Which pending rows make the next turn.

/// A pending trigger whose route is not waiting for a retry.
#[derive(Debug, Clone)]
pub struct Candidate {
    pub seq: i64,
    pub route: String,
    pub alone: bool,
    pub tries: u32,
    pub bytes: usize,
}

const MAX_ROWS: usize = 10;
const MAX_BYTES: usize = 1 << 20;
/// From this many crashes on a row runs by itself, so that a poisonous one fails alone.
const SUSPECT: u32 = 2;

impl Candidate {
    fn shares(&self) -> bool {
        !self.alone && self.tries < SUSPECT
    }
}

#[derive(Debug, Default, PartialEq)]
pub struct Pick {
    pub seqs: Vec<i64>,
    /// No row of the route was left behind, so one that arrives may join without overtaking it.
    pub open: bool,
}

/// The oldest row, with those of its route that directly follow it there.
pub fn start(oldest_first: &[Candidate]) -> Pick {
    match oldest_first.first() {
        None => Pick::default(),
        Some(first) if first.shares() => join(oldest_first, &first.route),
        Some(first) => Pick { seqs: vec![first.seq], open: false },
    }
}

pub fn join(oldest_first: &[Candidate], route: &str) -> Pick {
    let (mut seqs, mut bytes) = (Vec::new(), 0);
    for row in oldest_first.iter().filter(|row| row.route == route) {
        if !row.shares() || seqs.len() == MAX_ROWS || bytes > MAX_BYTES {
            return Pick { seqs, open: false };
        }
        seqs.push(row.seq);
        bytes += row.bytes;
    }
    Pick { seqs, open: true }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A row is its route's letter, then `!` if it runs alone or a digit for its tries.
    fn check(rows: &str, seqs: &[i64], open: bool) {
        let candidate = |(row, seq): (&str, i64)| Candidate {
            seq,
            route: row.chars().take(1).collect(),
            alone: row.ends_with('!'),
            tries: row.trim_start_matches(char::is_alphabetic).parse().unwrap_or(0),
            bytes: 10,
        };
        let rows: Vec<_> = rows.split_whitespace().zip(1..).map(candidate).collect();
        assert_eq!(start(&rows), Pick { seqs: seqs.to_vec(), open });
    }

    #[test]
    fn a_turn_has_one_route_and_keeps_its_order() {
        check("", &[], false);
        check("a b a b", &[1, 3], true);
        check(&"a ".repeat(12), &[1, 2, 3, 4, 5, 6, 7, 8, 9, 10], false);
        check("a! a", &[1], false);
        check("a a! a", &[1], false);
        check("a1 a1 a", &[1, 2, 3], true);
        check("a2 a2 a", &[1], false);
    }
}
