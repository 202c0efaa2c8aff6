//! `weigh completions` and `weigh man`, both made from the flags' definitions.

use std::io;

use clap::{Args, Command};
use clap_complete::Shell;

use crate::console::Console;
use crate::failure::{Answer, Outcome};

/// Print the script that lets a shell complete commands and flags
#[derive(Args)]
pub(crate) struct Completions {
    /// The shell
    shell: Shell,
}

impl Completions {
    pub(crate) fn run(self, mut cli: Command, console: &Console) -> Outcome {
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut cli, "weigh", &mut script);
        console.print(&String::from_utf8_lossy(&script))?;
        Ok(Answer::Yes)
    }
}

/// Print the man page
#[derive(Args)]
pub(crate) struct Man {}

impl Man {
    pub(crate) fn run(self, cli: Command, console: &Console) -> Outcome {
        let mut cli = cli.disable_help_subcommand(true);
        cli.build();
        let whole = clap_mangen::Man::new(cli.clone());
        let mut page = roff(|out| {
            whole.render_title(out)?;
            whole.render_name_section(out)?;
            whole.render_synopsis_section(out)?;
            whole.render_options_section(out)
        })?;
        for command in cli.get_subcommands() {
            let own = clap_mangen::Man::new(command.clone());
            let sections = roff(|out| {
                own.render_description_section(out)?;
                own.render_synopsis_section(out)?;
                own.render_options_section(out)
            })?;
            // What would be a page of its own becomes a section of this one.
            page += &format!(".SH \"WEIGH {}\"\n", command.get_name().to_uppercase());
            page += &sections.replace(".SH DESCRIPTION\n", "").replace("\n.SH ", "\n.SS ");
        }
        page += &format!(".SH EXIT STATUS\n{}\n", super::help::EXIT_CODES);
        console.print(&page)?;
        Ok(Answer::Yes)
    }
}

fn roff(render: impl FnOnce(&mut Vec<u8>) -> io::Result<()>) -> io::Result<String> {
    let mut text = Vec::new();
    render(&mut text)?;
    Ok(String::from_utf8_lossy(&text).into_owned())
}
