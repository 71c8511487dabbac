//! The documents that are made from the command line and the table of keys.

use std::fmt::Write as _;
use std::io::{self, Write};

use clap::ValueEnum;
use clap_mangen::Man;
use clap_mangen::roff::{Inline, Roff, bold, italic, roman};

use crate::config::{KEYS, Key, TENANT_KEYS};

/// What `mpxyd generate` can print.
#[derive(Clone, Copy, Debug, ValueEnum)]
pub enum Document {
    /// mpxyd(8)
    Man8,
    /// mpxyd.conf(5)
    Man5,
    /// etc/mpxyd.conf
    Config,
    /// The tables of docs/configuration.md
    Keys,
}

const SYNTAX: &str = "A line holds a key and its value, with white space or `=` between them. Keys \
    ignore case, and the last line for a key wins. `#` starts a comment. A value may be quoted. \
    Sizes in bytes may end in K, M, G or T, which are powers of 1024. A bad value or an unknown key \
    stops the start, with the file and line. `mpxyd check-config` prints the settings in effect.";

const SIGNALS: &[(&str, &str)] = &[
    (
        "SIGTERM, SIGINT",
        "Drain and disconnect every connection, then exit. A second one exits now.",
    ),
    ("SIGHUP", "Reopen the log file, and read tenants, limits, keys and `log_level` again."),
];

const FILES: &[(&str, &str)] = &[
    ("/etc/mpxyd.conf", "The settings; see `mpxyd.conf`(5)."),
    ("/run/mpxyd/mpxyd.sock", "The socket of the system's daemon."),
    ("/usr/share/doc/mpxyd", "The rest of the manual."),
];

/// A key as the documents show it.
struct Entry {
    name: String,
    default: &'static str,
    help: &'static str,
    allowed: String,
}

/// Each heading, and its keys.
fn sections() -> Vec<(&'static str, Vec<Entry>)> {
    fn section<T>(prefix: &str, keys: &[Key<T>]) -> (&'static str, Vec<Entry>) {
        let entry = |&Key { name, default, help, allowed, .. }: &Key<T>| Entry {
            name: format!("{prefix}{name}"),
            default,
            help,
            allowed: allowed(),
        };
        (keys[0].section, keys.iter().map(entry).collect())
    }
    let daemon = KEYS.chunk_by(|a, b| a.section == b.section).map(|keys| section("", keys));
    daemon.chain([section("tenant.NAME.", TENANT_KEYS)]).collect()
}

/// Text in which backquotes mark what is typed.
fn marked(text: &str) -> Vec<Inline> {
    let styles = [false, true].into_iter().cycle();
    text.split('`').zip(styles).map(|(s, typed)| if typed { bold(s) } else { roman(s) }).collect()
}

fn comment(out: &mut String, text: &str) {
    let mut line = String::from("#");
    for word in text.replace('`', "").split(' ') {
        if line.len() + word.len() >= 80 {
            let _ = writeln!(out, "{}", std::mem::replace(&mut line, "#".into()));
        }
        let _ = write!(line, " {word}");
    }
    let _ = writeln!(out, "{line}");
}

fn config_file() -> String {
    let mut out = String::new();
    comment(&mut out, "Settings of mpxyd; see mpxyd.conf(5). Each key is shown with its default.");
    comment(&mut out, SYNTAX);
    for (heading, keys) in sections() {
        let _ = writeln!(out, "\n### {heading}");
        for key in keys {
            out.push('\n');
            comment(&mut out, key.help);
            comment(&mut out, &format!("Range: {}", key.allowed));
            let _ = writeln!(out, "#{} {}", key.name, key.default);
        }
    }
    out
}

fn key_tables() -> String {
    let mut out = String::new();
    for (heading, keys) in sections() {
        let _ = writeln!(out, "\n## {heading}\n");
        out.push_str("| Key | Default | Range | Notes |\n| --- | --- | --- | --- |\n");
        for Entry { name, default, allowed, help } in keys {
            let _ = writeln!(out, "| `{name}` | `{default}` | {allowed} | {help} |");
        }
    }
    out
}

fn config_page() -> Roff {
    let mut page = Roff::new();
    let source = concat!("mpxyd ", env!("CARGO_PKG_VERSION"));
    page.control("TH", ["MPXYD.CONF", "5", " ", source]);
    page.control("SH", ["NAME"]).text([roman("mpxyd.conf - settings of the RDMA proxy")]);
    page.control("SH", ["DESCRIPTION"]).text(marked(SYNTAX));
    for (heading, keys) in sections() {
        page.control("SH", [heading.to_uppercase().as_str()]);
        for Entry { name, default, allowed, help } in keys {
            page.control("TP", []).text([bold(name)]).text(marked(help)).control("br", []);
            page.text(marked(&format!("Default: `{default}`. Range: {allowed}.")));
        }
    }
    page.control("SH", ["SEE ALSO"]).text(marked("`mpxyd`(8)"));
    page
}

fn program_page(mut program: clap::Command, out: &mut dyn Write) -> io::Result<()> {
    program = program.disable_help_subcommand(true);
    program.build();
    let page = Man::new(program.clone()).section("8");
    page.render_title(out)?;
    page.render_name_section(out)?;
    page.render_synopsis_section(out)?;
    page.render_description_section(out)?;
    page.render_options_section(out)?;
    let mut rest = Roff::new();
    rest.control("SH", ["COMMANDS"]);
    for command in program.get_subcommands_mut().filter(|command| !command.is_hide_set()) {
        let usage = command.render_usage().to_string();
        rest.control("SS", [usage.trim_start_matches("Usage: ").lines().next().unwrap_or("")]);
        let about = command.get_long_about().or(command.get_about());
        rest.text(marked(&about.map(ToString::to_string).unwrap_or_default()));
        for arg in command.get_arguments().filter(|a| !a.is_hide_set() && a.get_id() != "help") {
            let mut help = arg.get_help().map(ToString::to_string).unwrap_or_default();
            if arg.get_action().takes_values() {
                let words: Vec<_> = arg.get_possible_values();
                let words: Vec<_> = words.iter().map(|word| word.get_name()).collect();
                if !words.is_empty() {
                    let _ = write!(help, " [one of: {}]", words.join(", "));
                }
                if let [default] = arg.get_default_values() {
                    let _ = write!(help, " [default: {}]", default.display());
                }
            }
            rest.control("TP", []).text([bold(arg.to_string())]).text(marked(&help));
        }
    }
    for (heading, entries) in [("SIGNALS", SIGNALS), ("FILES", FILES)] {
        rest.control("SH", [heading]);
        for (name, text) in entries {
            rest.control("TP", []).text([italic(*name)]).text(marked(text));
        }
    }
    rest.control("SH", ["EXIT STATUS"]);
    rest.text([roman("0 for success, 1 for a failure, 2 for a bad command line.")]);
    rest.control("SH", ["SEE ALSO"]).text(marked("`mpxyd.conf`(5)"));
    rest.to_writer(out)
}

impl Document {
    /// Writes it. `program` is the command line.
    pub fn write(self, program: clap::Command, out: &mut dyn Write) -> io::Result<()> {
        match self {
            Self::Man8 => program_page(program, out),
            Self::Man5 => config_page().to_writer(out),
            Self::Config => out.write_all(config_file().as_bytes()),
            Self::Keys => out.write_all(key_tables().as_bytes()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::parse;

    #[test]
    fn the_shipped_file_means_the_same_with_its_keys_uncommented() {
        let file = config_file();
        let is_key = |line: &&str| line.starts_with(char::is_alphabetic);
        let keys: Vec<_> =
            file.lines().filter_map(|l| l.strip_prefix('#').filter(is_key)).collect();
        assert_eq!(keys.len(), KEYS.len() + TENANT_KEYS.len());
        let mut active = parse("", keys.join("\n").as_bytes(), &[]).unwrap();
        assert_eq!(active.warnings, [""; 0]);
        assert_eq!(active.config.tenants.remove("name"), Some(Default::default()));
        assert_eq!(active.config, parse("", file.as_bytes(), &[]).unwrap().config);
    }
}
