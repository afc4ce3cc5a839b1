// The sampler: one block for each row, whatever the rows' settings. ops/cuda/sampler.rs writes and reads these
// structs. No sum depends on timing or on other rows, so a row's result is a function of that row.

enum Pick { GIVEN, BEST, CANDIDATES, TRUNCATED, MIROSTAT_ZIPF, MIROSTAT_SURPRISE };
enum Fault { NO_FAULT, NOT_A_NUMBER, NOTHING_ALLOWED };

// Whatever is unset is negative. Masks and terms follow the rows, at these offsets in words.
struct Settings {
  int pick, token_or_count, top_logprobs, mask_at, terms_at, term_count, top_k;
  float temperature, top_p, min_p, tail_free, typical_p, mu;
  unsigned noise_key[2];
};

struct Term {
  int token;
  float bias, repetition, penalty;
};

// The top logprobs follow it, and then the candidates.
struct Result {
  int token, fault, top_count, candidate_count;
  float logprob, surprise;
};

struct Ranked {
  int token;
  float logprob;
};

static inline Fault fault_of(Entry peak) {
  return peak.value == infinity() ? NOT_A_NUMBER : peak.value == -infinity() ? NOTHING_ALLOWED : NO_FAULT;
}

static inline float apply(Term term, float logit) {
  float biased = logit + term.bias;
  if (biased == -infinity()) return biased;
  float value = (biased > 0 ? biased / term.repetition : biased * term.repetition) - term.penalty;
  return value > TERM_LIMIT ? TERM_LIMIT : value < -TERM_LIMIT ? -TERM_LIMIT : value;
}

// Fills `row` with each token's score after the mask and the terms.
template <class Score>
static inline Candidates adjust(Entry* row, const Logits& logits, const Settings& settings, const int* words,
                                Score score) {
  Candidates candidates = {row, logits.count};
  const int* mask = settings.mask_at < 0 ? nullptr : words + settings.mask_at;
  for_each(logits, 0, [&](Entry entry, int index) {
    bool allowed = !mask || mask[entry.token / 32] >> entry.token % 32 & 1;
    candidates[index] = {allowed ? score(entry.value) : -infinity(), entry.token};
  });
  __syncthreads();
  const Term* terms = reinterpret_cast<const Term*>(words + settings.terms_at);
  for (int index = threadIdx.x; index < settings.term_count; index += blockDim.x) {
    Term term = terms[index];
    row[term.token].value = apply(term, row[term.token].value);
  }
  __syncthreads();
  return candidates;
}

static inline void draw(Result& result, Candidates& candidates, float peak, const Settings& settings, int vocab_size) {
  int kept = 0;
  for_each(candidates, 0, [&](Entry entry, int) {
    // The peak goes first, so that a tiny temperature can't overflow.
    entry.value = (entry.value - peak) / settings.temperature;
    if (entry.value > -infinity()) candidates[kept++] = entry;
  });
  candidates.count = kept;

  double log_total = settings.pick == TRUNCATED ? 0 : log(total_weight(candidates));
  int top_k = settings.pick == MIROSTAT_ZIPF ? zipf_top_k(candidates, settings.mu, vocab_size) : settings.top_k;
  if (top_k >= 0) keep_best(candidates, top_k);
  if (settings.top_p >= 0) keep_mass(candidates, 0, total_weight(candidates) * settings.top_p);
  if (settings.min_p >= 0) retain(candidates, 0, [&](float value) { return expf(value) >= settings.min_p; });
  if (settings.tail_free >= 0) drop_tail(candidates, settings.tail_free);
  if (settings.typical_p >= 0) keep_typical(candidates, settings.typical_p);
  if (settings.pick == MIROSTAT_SURPRISE) {
    double lowest = fmin(log_total - settings.mu * LN_2, 0.0);
    retain(candidates, 0, [=](float value) { return value >= lowest; });
  }

  Entry winner = race(candidates, settings.noise_key);
  result.token = winner.token;
  if (settings.pick != TRUNCATED) result.surprise = float((log_total - winner.value) / LN_2);
}

static inline Result sample_row(Ranked* ranked, Entry* scratch, const Scalar* row, const Settings& settings,
                                const int* words, int vocab_size) {
  Result result = {settings.pick == GIVEN ? settings.token_or_count : 0};
  bool wants_logprobs = settings.top_logprobs >= 0;
  if (settings.pick == GIVEN && !wants_logprobs) return result;

  Logits logits = {row, own_count(vocab_size)};
  Entry peak = block_best(own_best(logits));
  if (fault_of(peak)) return {0, fault_of(peak)};
  float log_total = 0;
  if (wants_logprobs || settings.pick == CANDIDATES) {
    log_total = float(log(sum_over(logits, 0, [=](float value) { return expf(value - peak.value); })));
  }
  auto logprob = [=](float logit) { return logit - peak.value - log_total; };
  auto report = [&](Entry entry, int rank) {
    if (threadIdx.x == 0) ranked[rank] = {entry.token, logprob(widen(row[entry.token]))};
  };
  if (wants_logprobs) ranked += result.top_count = for_best(logits, settings.top_logprobs, report);

  bool is_adjusted = settings.mask_at >= 0 || settings.term_count > 0;
  if (settings.pick == CANDIDATES) {
    Candidates candidates = adjust(scratch, logits, settings, words, logprob);
    result.candidate_count = for_best(candidates, settings.token_or_count, report);
  } else if (settings.pick == BEST && !is_adjusted) {
    result.token = peak.token;
  } else if (settings.pick != GIVEN) {
    Candidates candidates = adjust(scratch, logits, settings, words, [](float logit) { return logit; });
    Entry best = is_adjusted ? block_best(own_best(candidates)) : peak;
    if (fault_of(best)) return {0, fault_of(best)};
    result.token = best.token;
    if (settings.pick != BEST) draw(result, candidates, best.value, settings, vocab_size);
  }
  if (wants_logprobs) result.logprob = logprob(widen(row[result.token]));
  return result;
}

// A row of `scratch` has an entry for each token, rounded up to a multiple of the block's size.
KERNEL(sample, SAMPLER_THREADS)(int* results, int* scratch, const Scalar* logits, const int* words, int vocab_size,
                                int result_words) {
  long long row = blockIdx.x, places = (vocab_size + blockDim.x - 1) / blockDim.x * blockDim.x;
  Result* to = reinterpret_cast<Result*>(results + row * result_words);
  Settings settings = reinterpret_cast<const Settings*>(words)[row];
  Result result = sample_row(reinterpret_cast<Ranked*>(to + 1), reinterpret_cast<Entry*>(scratch) + row * places,
                             logits + row * vocab_size, settings, words, vocab_size);
  if (threadIdx.x == 0) *to = result;
}
