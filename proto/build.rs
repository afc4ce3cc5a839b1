//! Generates the gRPC code. `protox` parses the files, so no `protoc` has to be installed.

use std::{env, error::Error, fs, path::PathBuf};

use prost::Message;

const PUBLIC: &[&str] = &["weft/v1/inference.proto", "weft/v1/admin.proto"];
const INTERNAL: &[&str] = &["weft/internal/v1/worker.proto"];

/// Messages whose fields are also JSON fields and command-line flags, so that each is declared once.
const SETTINGS: &[&str] = &["Sampling", "Ending", "AskSettings"];
/// Messages whose fields are also JSON fields.
const JSON_OBJECTS: &[&str] = &["StructuredOutputStart", "CompletionBoundary", "AlternateEnvelope"];

const SERIALIZE: &str = "#[derive(serde::Serialize)]";

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo:rerun-if-changed=weft");
    let reflected = protox::compile(PUBLIC, ["."])?;
    let out = PathBuf::from(env::var("OUT_DIR")?);
    fs::write(out.join("public.bin"), reflected.encode_to_vec())?;

    let mut builder = tonic_prost_build::configure()
        .btree_map(".")
        .message_attribute("weft.v1.ClusterStatus", SERIALIZE)
        .message_attribute("weft.v1.ModelStatus", SERIALIZE)
        .message_attribute("weft.v1.WorkerStatus", SERIALIZE)
        .field_attribute("weft.v1.CompletionBoundary.alternate_envelope", "#[schema(inline)]");
    for message in reflected.file.iter().flat_map(|file| &file.message_type) {
        let name = message.name();
        let path = format!("weft.v1.{name}");
        if SETTINGS.contains(&name) || JSON_OBJECTS.contains(&name) {
            let json = "#[derive(serde::Serialize, serde::Deserialize, utoipa::ToSchema)]
                        #[serde(default, deny_unknown_fields)]";
            builder = builder.message_attribute(&path, json);
        }
        if !SETTINGS.contains(&name) {
            continue;
        }
        let heading = name.trim_start_matches("Ask");
        let flags = format!(
            "#[derive(clap::Args)] #[command(next_help_heading = {heading:?}, about = None, long_about = None)]"
        );
        builder = builder.message_attribute(&path, flags);
        for field in &message.field {
            builder = builder.field_attribute(format!("{path}.{}", field.name()), flag(field.name()));
        }
    }
    builder.compile_fds(protox::compile([PUBLIC, INTERNAL].concat(), ["."])?)?;

    // clap tells optional and repeated flags by the bare names of their types.
    let generated = out.join("weft.v1.rs");
    let code = fs::read_to_string(&generated)?;
    fs::write(
        generated,
        code.replace("::core::option::Option<", "Option<").replace("::prost::alloc::vec::Vec<", "Vec<"),
    )?;
    Ok(())
}

fn flag(field: &str) -> &'static str {
    match field {
        "logit_bias" => {
            r#"#[arg(long, value_name = "ID=BIAS,...", value_parser = crate::parse_logit_bias)]
               #[arg(default_value = "", hide_default_value = true)]"#
        }
        "allowed_token_ids" | "stop_token_ids" => {
            r#"#[arg(long, value_name = "ID,...", value_delimiter = ',')]"#
        }
        "stop" | "dry_sequence_breakers" => r#"#[arg(long, value_name = "TEXT")]"#,
        "include_stop_str_in_output" | "ignore_eos" | "use_beam_search" => "#[arg(long)]",
        "preset" | "mode" | "execution" => r#"#[arg(long, value_name = "NAME")]"#,
        _ => r#"#[arg(long, value_name = "N", allow_negative_numbers = true)]"#,
    }
}
