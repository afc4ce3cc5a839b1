//! Answers for a terminal, with a bar for each candidate.

use weft_proto::v1::{Answer, Probability};

const BAR_CELLS: usize = 30;
const EIGHTHS: [&str; 8] = ["", "▏", "▎", "▍", "▌", "▋", "▊", "▉"];

pub fn draw(answers: &[Answer]) -> String {
    let mut text = String::new();
    for answer in answers {
        text += &format!("{}: {}\n", answer.name, answer.value);
        text.extend(answer.probabilities.iter().map(row));
    }
    text
}

/// The label comes last, where its width on the screen moves nothing.
fn row(Probability { candidate, probability }: &Probability) -> String {
    let eighths = (probability.clamp(0.0, 1.0) * (8 * BAR_CELLS) as f64).round() as usize;
    let bar = "█".repeat(eighths / 8) + EIGHTHS[eighths % 8];
    format!("  {bar:BAR_CELLS$} {:5.1}%  {candidate}\n", 100.0 * probability)
}
