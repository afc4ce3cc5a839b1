//! The kernels' source as a program for the host, under AddressSanitizer, and launches sent to it.

use std::{
    collections::HashMap,
    fs,
    io::{BufWriter, Read, Write},
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    sync::{Arc, LazyLock, Mutex, OnceLock},
};

use anyhow::{Context, Result, bail};
use tch::Tensor;
use weft_compute::ops::cuda::Argument;

pub struct KernelProcess {
    child: Child,
    kernels: Vec<String>,
}

/// An argument that outlives its launch, as those of a graph do.
pub enum Value {
    Read(Tensor),
    Write(Tensor),
    Null,
    Int(i32),
    Float(f32),
}

/// The name and the largest block of each kernel.
pub fn declarations(source: &str) -> Vec<(&str, &str)> {
    source
        .lines()
        .filter_map(|line| line.strip_prefix("KERNEL(")?.split_once(')')?.0.split_once(", "))
        .collect()
}

/// Programs are kept between runs, and tests that want the same one wait for one compiler.
fn compile(source: &str, optimisation: &str) -> PathBuf {
    static PROGRAMS: LazyLock<Mutex<HashMap<PathBuf, Arc<OnceLock<()>>>>> = LazyLock::new(Mutex::default);
    let kernels = declarations(source).into_iter().map(|(name, threads)| format!("DO({name}, {threads})"));
    let kernels = Vec::from_iter(kernels).join(" ");
    let (emulation, launcher) = (include_str!("emulation.h"), include_str!("launcher.h"));
    let text = format!(
        "{emulation}{source}#define FOR_EACH_KERNEL(DO) {kernels}\n#line 1 \"launcher.h\"\n{launcher}"
    );
    let flags = format!(
        "-std=c++17 {optimisation} -g1 -ffp-contract=off -fno-strict-aliasing -fcf-protection=none -U_FORTIFY_SOURCE \
         -fsanitize=address,alignment,bounds,integer-divide-by-zero -fno-sanitize-recover=all \
         --param=asan-use-after-return=0"
    );
    let name = format!("kernels-{:.16}", blake3::hash(format!("{flags}{text}").as_bytes()).to_hex());
    let program = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
    let once = PROGRAMS.lock().unwrap().entry(program.clone()).or_default().clone();
    once.get_or_init(|| {
        if !program.exists() {
            let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
            fs::write(folder.path().join("host.cpp"), text).unwrap();
            let compiled = Command::new("g++")
                .args(flags.split(' '))
                .arg("host.cpp")
                .current_dir(&folder)
                .output()
                .unwrap();
            assert!(compiled.status.success(), "{}", String::from_utf8_lossy(&compiled.stderr));
            fs::rename(folder.path().join("a.out"), &program).unwrap();
        }
    });
    program
}

impl KernelProcess {
    pub fn start(source: &str, optimisation: &str) -> Self {
        let mut command = Command::new(compile(source, optimisation));
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let kernels = declarations(source).into_iter().map(|(name, _)| name.to_owned()).collect();
        Self { child: command.spawn().unwrap(), kernels }
    }

    /// If the program dies, the error is its last words.
    pub fn launch(&mut self, kernel: &str, grid: [usize; 3], threads: usize, values: &[Value]) -> Result<()> {
        let number = self.kernels.iter().position(|name| name == kernel).context("no such kernel")?;
        let request = [number, threads, values.len(), grid[0], grid[1], grid[2]].map(|word| word as u32);
        if self.exchange(&request, values).is_err() {
            let mut report = String::new();
            self.child.stderr.as_mut().unwrap().read_to_string(&mut report)?;
            bail!("{report:.2000}");
        }
        Ok(())
    }

    fn exchange(&mut self, request: &[u32], values: &[Value]) -> std::io::Result<()> {
        let mut input = BufWriter::new(self.child.stdin.as_mut().unwrap());
        input.write_all(bytemuck::cast_slice(request))?;
        for value in values {
            let (kind, element_bytes, bytes) = match value {
                Value::Read(tensor) => (0, tensor.kind().elt_size_in_bytes(), bytes_of(tensor)),
                Value::Write(tensor) => (1, tensor.kind().elt_size_in_bytes(), bytes_of(tensor)),
                Value::Null => (2, 0, Vec::new()),
                Value::Int(value) => (3, 0, value.to_ne_bytes().into()),
                Value::Float(value) => (4, 0, value.to_ne_bytes().into()),
            };
            input.write_all(bytemuck::cast_slice(&[kind, element_bytes as u32, bytes.len() as u32]))?;
            input.write_all(&bytes)?;
        }
        input.flush()?;
        for value in values {
            if let Value::Write(tensor) = value {
                let mut bytes = vec![0; tensor.numel() * tensor.kind().elt_size_in_bytes()];
                self.child.stdout.as_mut().unwrap().read_exact(&mut bytes)?;
                tensor.shallow_clone().copy_(&Tensor::from_data_size(&bytes, &tensor.size(), tensor.kind()));
            }
        }
        Ok(())
    }
}

fn bytes_of(tensor: &Tensor) -> Vec<u8> {
    assert!(tensor.is_contiguous(), "a kernel would misread a tensor with gaps");
    let mut bytes = vec![0; tensor.numel() * tensor.kind().elt_size_in_bytes()];
    tensor.copy_data_u8(&mut bytes, tensor.numel());
    bytes
}

impl Drop for KernelProcess {
    /// Waiting closes its input, at which it exits.
    fn drop(&mut self) {
        let _ = self.child.wait();
    }
}

impl From<&Argument<'_>> for Value {
    fn from(argument: &Argument) -> Self {
        match *argument {
            Argument::Read(tensor) => Self::Read(tensor.shallow_clone()),
            Argument::Write(tensor) => Self::Write(tensor.shallow_clone()),
            Argument::Null => Self::Null,
            Argument::Int(value) => Self::Int(value.try_into().unwrap()),
            Argument::Float(value) => Self::Float(value),
        }
    }
}
