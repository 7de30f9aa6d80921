//! Showing names, which may hold any character.

/// The text with an escape, such as `\n` or `\u{1b}`, for each character that would end the line,
/// reorder it, or give a terminal a command. Doing it twice changes nothing more.
pub fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        if c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}') {
            shown.extend(c.escape_debug());
        } else {
            shown.push(c);
        }
    }
    shown
}
