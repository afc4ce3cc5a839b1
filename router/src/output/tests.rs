use std::sync::LazyLock;

use proptest::prelude::*;

use super::*;
use crate::protocol::Protocol;

static BYTES: LazyLock<Arc<Tokenizer>> = LazyLock::new(|| Arc::new(Tokenizer::bytewise(&["<eos>"])));

fn phrases(list: &[&str]) -> Option<Phrases> {
    Phrases::new(&list.iter().map(|phrase| phrase.to_string()).collect::<Vec<_>>())
}

fn stopping_at(stops: &[&str]) -> TextRules {
    let tokenizer = BYTES.clone();
    let protocol = Arc::new(Protocol::detect(&tokenizer, None, None));
    let layout = Layout {
        protocol,
        prelude: None,
        first: Section::Verbatim,
        may_reason: false,
        calls_only_first: false,
        toolbox: None,
    };
    TextRules {
        tokenizer,
        stops: phrases(stops),
        blocked: None,
        include_stop: false,
        min_tokens: 0,
        starts_text: false,
        layout: Arc::new(layout),
        call_seed: 0,
    }
}

/// Writes one event for each part, the last with LENGTH, until the choice ends.
fn write<Part: AsRef<[u8]>>(rules: TextRules, parts: &[Part]) -> Vec<Choice> {
    let mut writer = ChoiceWriter::new(Arc::new(rules), 0);
    let mut pieces = Vec::<Choice>::new();
    for (index, part) in parts.iter().enumerate() {
        if pieces.last().is_some_and(|piece| piece.finish_reason() != FinishReason::Unspecified) {
            break;
        }
        let mut event = RunEvent {
            tokens: part.as_ref().iter().map(|&byte| byte.into()).collect(),
            ..Default::default()
        };
        if index + 1 == parts.len() {
            event.set_finish_reason(FinishReason::Length);
        }
        pieces.push(writer.write(event));
    }
    pieces
}

fn texts(pieces: &[Choice]) -> Vec<&str> {
    pieces.iter().map(|piece| piece.text.as_str()).collect()
}

#[test]
fn the_start_of_a_stop_string_never_reaches_the_client() {
    let pieces = write(stopping_at(&["END"]), &["ok ", "EN", "D!", "more"]);
    assert_eq!(texts(&pieces), ["ok ", "", ""]);
    assert_eq!((pieces[2].finish_reason(), pieces[2].stop_string()), (FinishReason::Stop, "END"));
}

#[test]
fn a_stop_string_that_is_never_completed_is_released() {
    let pieces = write(stopping_at(&["END"]), &["ok ", "EN"]);
    assert_eq!((texts(&pieces), pieces[1].finish_reason()), (vec!["ok ", "EN"], FinishReason::Length));
}

#[test]
fn only_what_could_become_a_stop_string_is_held() {
    let pieces = write(stopping_at(&["a stop string of thirty bytes."]), &["this is a", " s", "tory", "."]);
    assert_eq!(texts(&pieces), ["this is ", "", "a story", "."]);
}

#[test]
fn a_stop_string_can_be_kept_and_waits_for_min_tokens() {
    let rules = TextRules { include_stop: true, min_tokens: 3, ..stopping_at(&["."]) };
    assert_eq!(texts(&write(rules, &["a.", "b.c"])), ["a.", "b."]);
}

#[test]
fn a_blocked_phrase_is_sent_neither_as_text_nor_as_tokens() {
    let rules = TextRules { blocked: phrases(&["secret"]).map(Arc::new), ..stopping_at(&[]) };
    let pieces = write(rules, &["a sec", "re", "t here"]);
    assert_eq!(texts(&pieces).concat(), "a ");
    assert_eq!(pieces.iter().flat_map(|piece| piece.token_ids.clone()).collect::<Vec<_>>(), [97, 32]);
    assert_eq!(pieces[2].finish_reason(), FinishReason::ContentFilter);
}

#[test]
fn characters_that_span_tokens_arrive_whole_at_every_length() {
    let bytes = "né🦀語".as_bytes();
    for length in 1..=bytes.len() {
        let parts: Vec<_> = bytes[..length].chunks(1).collect();
        assert_eq!(
            texts(&write(stopping_at(&[]), &parts)).concat(),
            String::from_utf8_lossy(&bytes[..length])
        );
    }
}

proptest! {
    #[test]
    fn how_the_bytes_are_split_does_not_matter(
        bytes in prop::collection::vec(prop::sample::select(b"ab\xc3\xa9\xf0\x9f\xa6\x80".to_vec()), 1..30),
        stops in prop::collection::vec("[abé]{2,4}", 0..3),
        size in 1..5usize,
    ) {
        let stops: Vec<_> = stops.iter().map(String::as_str).collect();
        let text = String::from_utf8_lossy(&bytes);
        let first = stops.iter().filter_map(|stop| text.find(stop).map(|start| (start + stop.len(), start))).min();
        let parts: Vec<_> = bytes.chunks(size).collect();
        let streamed = texts(&write(stopping_at(&stops), &parts)).concat();
        prop_assert_eq!(streamed, &text[..first.map_or(text.len(), |(_, start)| start)]);
    }
}
