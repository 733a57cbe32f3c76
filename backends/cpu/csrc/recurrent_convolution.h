// The causal convolution over one sequence's new tokens, and the inputs that it keeps for later calls.
#pragma once

#include "recurrent.h"

namespace hal {

struct Tokens {
  int64_t first, count;  // within the sequence's new tokens
};

class Convolution {
 public:
  Convolution(const Recurrent& plan, const TokenRows& inputs, int64_t count, const TokenRows& history, bool is_new,
              float* scratch)
      : plan_(plan), inputs_(inputs), history_(history), count_(count), past_(plan.conv_size - 1), is_new_(is_new),
        scratch_(scratch) {}

  // Rows of `width` floats, after the SiLU.
  void run(Tokens tokens, int64_t channel, int64_t size, int64_t width, float* out) const {
    float* const inputs = scratch_;
    read_inputs({tokens.first - past_, tokens.count + past_}, channel, size, width, inputs);
    const int64_t taps = plan_.conv_size, channels = plan_.channels();
    for (int64_t i = 0; i < width; i += kLanes) {
      auto weight = [&](int64_t tap) {
        return i < size ? load(plan_.taps + tap * channels + channel + i, size - i) : Vec{};
      };
      const Vec bias = plan_.conv_bias && i < size ? load(plan_.conv_bias + channel + i, size - i) : Vec{};
      const float* in = inputs + i;
      if (taps == 4) {  // as in every model so far: weights and window stay in registers
        const Vec w0 = weight(0), w1 = weight(1), w2 = weight(2), w3 = weight(3);
        Vec x0 = load(in), x1 = load(in + width), x2 = load(in + 2 * width);
        for (int64_t t = 0; t < tokens.count; t++) {
          const Vec x3 = load(in + (t + 3) * width);
          store(out + t * width + i, fma(w3, x3, fma(w2, x2, fma(w1, x1, fma(w0, x0, bias)))));
          x0 = x1, x1 = x2, x2 = x3;
        }
        continue;
      }
      for (int64_t t = 0; t < tokens.count; t++) {
        Vec sum = bias;
        for (int64_t tap = 0; tap < taps; tap++) sum = fma(weight(tap), load(in + (t + tap) * width), sum);
        store(out + t * width + i, sum);
      }
    }
    for (int64_t t = 0; t < tokens.count; t++) {
      // Rows lie too far apart for the processor to guess the next chunk's.
      if (const int64_t later = tokens.first + kChunk + t; later < count_)
        prefetch(inputs_.at(later, channel), size * element_size(plan_.dtype));
      for (int64_t i = t * width; i < (t + 1) * width; i += kLanes) store(out + i, silu(load(out + i)));
    }
  }

  // Writes these channels of the history as it is after some of the new tokens. `to` may be the history itself.
  void keep(int64_t tokens, int64_t channel, int64_t size, const TokenRows& to) const {
    const int64_t bytes = size * element_size(plan_.dtype);
    for (int64_t row = 0; row < past_; row++) {
      const int64_t token = tokens - past_ + row;
      if (token >= 0) std::memmove(to.at(row, channel), inputs_.at(token, channel), bytes);
      else if (is_new_) std::memset(to.at(row, channel), 0, bytes);
      else std::memmove(to.at(row, channel), history_.at(past_ + token, channel), bytes);
    }
  }

  // Copies these channels of the inputs from token `first` on.
  void keep_drafts(int64_t first, int64_t channel, int64_t size, const TokenRows& to) const {
    for (int64_t token = first; token < count_; token++)
      std::memmove(to.at(token - first, channel), inputs_.at(token, channel), size * element_size(plan_.dtype));
  }

 private:
  // The convolution's inputs at `size` channels for `tokens`, which may start before the first new one.
  void read_inputs(Tokens tokens, int64_t channel, int64_t size, int64_t width, float* to) const {
    const int64_t old = std::clamp<int64_t>(-tokens.first, 0, tokens.count);
    if (is_new_) std::memset(to, 0, old * width * sizeof(float));
    else if (old) read_rows(history_.from(past_ + tokens.first, channel), old, size, width, {to, width});
    read_rows(inputs_.from(tokens.first + old, channel), tokens.count - old, size, width, {to + old * width, width});
  }

  const Recurrent& plan_;
  const TokenRows inputs_, history_;
  const int64_t count_, past_;
  const bool is_new_;
  float* const scratch_;
};

}  // namespace hal
