//! Random numbers that follow from the seed and a field's name alone, in any build and beside any fields.

pub struct Draws(blake3::OutputReader);

impl Draws {
    pub fn new(seed: i64, field: &str, purpose: &str) -> Self {
        let mut hasher = blake3::Hasher::new_derive_key(purpose);
        Self(hasher.update(&seed.to_le_bytes()).update(field.as_bytes()).finalize_xof())
    }

    pub fn number(&mut self) -> u64 {
        let mut bytes = [0; 8];
        self.0.fill(&mut bytes);
        u64::from_le_bytes(bytes)
    }

    /// For bounds as small as ours, the remainder's bias is below 2^-54.
    pub fn below(&mut self, bound: usize) -> usize {
        (self.number() % bound as u64) as usize
    }

    /// At least 0 and below 1.
    pub fn fraction(&mut self) -> f64 {
        (self.number() >> 11) as f64 / (1u64 << 53) as f64
    }
}
