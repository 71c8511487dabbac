//! The lines of a configuration file, as people type them and editors save them.

/// A line that is neither blank nor a comment.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Line<'a> {
    /// In lower case, with `_` for `-`.
    pub key: String,
    /// Without quotes, comment or surrounding space.
    pub value: Result<&'a str, &'static str>,
}

const QUOTES: [(char, char); 4] = [('"', '"'), ('\'', '\''), ('“', '”'), ('‘', '’')];

/// The text of a file in UTF-8, or in UTF-16 with its byte order mark, with `\n` ending its lines.
/// Other encodings can differ only in comments and paths; their bytes become U+FFFD, which no value
/// may hold.
pub(super) fn decode(bytes: &[u8]) -> String {
    let (text, ..) = encoding_rs::UTF_8.decode(bytes);
    // Byte order marks, also of concatenated files; zero-width spaces; the end mark of DOS.
    text.replace(['\u{feff}', '\u{200b}', '\u{1a}'], "").replace("\r\n", "\n").replace('\r', "\n")
}

fn is_comment(text: &str) -> bool {
    text.starts_with(['#', ';']) || text == "//" || text.starts_with("// ")
}

/// Splits `key value`, `key = value` or `key: value`.
pub(super) fn split(line: &str) -> Option<Line<'_>> {
    let line = line.trim();
    if line.is_empty() || line.starts_with("//") || is_comment(line) {
        return None;
    }
    let end = line.find(|c: char| c.is_whitespace() || c == '=' || c == ':');
    let (key, rest) = line.split_at(end.unwrap_or(line.len()));
    let rest = rest.trim_start();
    let separator = rest.starts_with('=') || (rest.starts_with(':') && !rest.starts_with("::"));
    let rest = if separator { rest[1..].trim_start() } else { rest };
    Some(Line { key: normal_key(key), value: value(rest) })
}

pub(super) fn normal_key(key: &str) -> String {
    let key = key.trim().to_lowercase();
    // A tenant's name keeps its dashes.
    let (tenant, key) = key.split_at(key.rfind('.').unwrap_or(0));
    format!("{tenant}{}", key.replace('-', "_"))
}

fn value(text: &str) -> Result<&str, &'static str> {
    for (open, close) in QUOTES {
        if let Some(rest) = text.strip_prefix(open) {
            let (inside, after) = rest.split_once(close).ok_or("the quote is not closed")?;
            let after = after.trim_start();
            let ends = after.is_empty() || is_comment(after);
            return if ends { Ok(inside) } else { Err("text follows the closing quote") };
        }
    }
    let mut starts_word = true;
    for (at, c) in text.char_indices() {
        if starts_word && is_comment(&text[at..]) {
            return Ok(text[..at].trim_end());
        }
        starts_word = c.is_whitespace();
    }
    Ok(text)
}

/// Writes a value so that [`split`] reads it back.
pub(super) fn quote(text: String) -> String {
    if text.trim() == text && value(&text) == Ok(&text) && !text.contains(char::is_whitespace) {
        return text;
    }
    let (open, close) = QUOTES.into_iter().find(|q| !text.contains(q.1)).unwrap_or(QUOTES[0]);
    format!("{open}{text}{close}")
}
