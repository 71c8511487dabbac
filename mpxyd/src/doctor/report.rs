//! The findings, and how they are printed.

use std::fmt;

/// How much a finding matters.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Level {
    Ok,
    /// Worth knowing, and nothing to mend.
    Note,
    /// It works, with a drawback.
    Warn,
    /// It keeps the daemon, or this user, from working.
    Fail,
}

/// The findings so far, each with its level, subject, text and perhaps a fix.
#[derive(Debug, Default)]
pub struct Report(Vec<(Level, String, String, Option<String>)>);

impl Report {
    pub fn say(&mut self, level: Level, subject: &str, text: impl fmt::Display) {
        self.0.push((level, subject.into(), text.to_string(), None));
    }

    pub fn advise(
        &mut self,
        level: Level,
        subject: &str,
        text: impl fmt::Display,
        fix: impl fmt::Display,
    ) {
        self.0.push((level, subject.into(), text.to_string(), Some(fix.to_string())));
    }

    pub fn failures(&self) -> usize {
        self.0.iter().filter(|finding| finding.0 == Level::Fail).count()
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (level, subject, text, fix) in &self.0 {
            let label = match level {
                Level::Ok => "ok",
                Level::Note => "note",
                Level::Warn => "warn",
                Level::Fail => "FAIL",
            };
            writeln!(f, "{label:<5} {subject}: {}", text.replace('\n', "\n      "))?;
            if let Some(fix) = fix {
                writeln!(f, "      fix: {fix}")?;
            }
        }
        Ok(())
    }
}
