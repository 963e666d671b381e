// Fits the cost model's Rates to the times that time_configs wrote. It needs no GPU.
//
//   time_configs < cases.txt | fit_rates
//
// The model is there to rank a product's configurations, so an error that all of them share counts for little.
#include <cmath>
#include <utility>

#include "timed_product.hpp"

using namespace spmul;
using namespace spmul::cuda;

namespace {

struct NamedRate {
  std::string name;
  double* value;
};

std::vector<NamedRate> named_rates(Rates& r) {
  std::vector<NamedRate> rates{{"memory_efficiency", &r.memory_efficiency},
                               {"uneven_memory", &r.uneven_memory},
                               {"l2_bytes", &r.l2_bytes},
                               {"steady_l2_bytes", &r.steady_l2_bytes},
                               {"load_latency", &r.load_latency},
                               {"held_stages", &r.held_stages},
                               {"early_substage", &r.early_substage},
                               {"promoted_substage", &r.promoted_substage},
                               {"spare_weight", &r.spare_weight},
                               {"lockstep", &r.lockstep},
                               {"ragged_wave", &r.ragged_wave},
                               {"power_share", &r.power_share},
                               {"power_l2_byte", &r.power_l2_byte},
                               {"fill_byte", &r.fill_byte},
                               {"promotion", &r.promotion},
                               {"two_halves", &r.two_halves},
                               {"mma_fragment", &r.mma_fragment},
                               {"mma_byte", &r.mma_byte},
                               {"mma_stage_gap", &r.mma_stage_gap},
                               {"launch", &r.launch},
                               {"mma_launch", &r.mma_launch},
                               {"late_start", &r.late_start},
                               {"pile_up", &r.pile_up},
                               {"stragglers", &r.stragglers},
                               {"block_start", &r.block_start},
                               {"second_wave", &r.second_wave},
                               {"split_finish", &r.split_finish},
                               {"split_k_byte", &r.split_k_byte},
                               {"plain_output", &r.plain_output},
                               {"general_output", &r.general_output},
                               {"tma_output", &r.tma_output},
                               {"store_wait", &r.store_wait},
                               {"wide_finish", &r.wide_finish},
                               {"direct_output", &r.direct_output},
                               {"activation", &r.activation},
                               {"addend", &r.addend},
                               {"lone_finish", &r.lone_finish},
                               {"fp32_fragment", &r.fp32_fragment},
                               {"fp32_split", &r.fp32_split}};
  for (std::size_t i = 0; i < r.formats.size(); ++i) {
    Rates::OfFormat& f = r.formats.at(i);
    const auto add = [&](const char* name, double& value) {
      rates.push_back({concat("formats[", i, "].", name), &value});
    };
    add("wgmma_token", f.wgmma_token);
    add("wgmma_start", f.wgmma_start);
    add("wgmma_unpack", f.wgmma_unpack);
    add("wgmma_stage_gap", f.wgmma_stage_gap);
    add("mma_unpack", f.mma_unpack);
  }
  require(rates.size() * sizeof(double) == sizeof(Rates), "named_rates does not list every member of Rates");
  return rates;
}

/// The timed configurations of one product.
using Race = std::vector<TimedProduct>;

struct Score {
  double error = 0;   ///< The mean square of the estimates' log errors, less most of what a product's have in common.
  double regret = 0;  ///< The geometric mean of the chosen configuration's time over the fastest one's.
};

Score score_of(const std::vector<Race>& races, const Hardware& hardware) {
  constexpr double weight_of_shared_error = 0.1;  // The families' estimates must still be in the same unit.
  Score total;
  for (const Race& race : races) {
    const Problem problem = Problem::of(race.front().of.product(), hardware, Kernel::automatic);
    double sum = 0, squares = 0, lowest = INFINITY, chosen = 0, fastest = INFINITY;
    for (const TimedProduct& timed : race) {
      const std::optional<Choice> choice = choice_of(timed.config, problem);
      if (!choice) fail(Status::argument, "a timed configuration cannot run its product; time them with this build");
      const double error = std::log(choice->microseconds / timed.microseconds);
      sum += error;
      squares += error * error;
      if (choice->microseconds < lowest) chosen = timed.microseconds;
      lowest = std::min(lowest, choice->microseconds);
      fastest = std::min(fastest, timed.microseconds);
    }
    const auto count = static_cast<double>(race.size());
    total.error += squares / count - (1 - weight_of_shared_error) * std::pow(sum / count, 2);
    total.regret += std::log(chosen / fastest);
  }
  const auto count = static_cast<double>(races.size());
  return {total.error / count, std::exp(total.regret / count)};
}

/// Coordinate descent, by factors so that a rate keeps its sign. The model has steps, so it has no useful gradient.
void fit(const std::vector<Race>& races, Hardware& hardware) {
  constexpr double least_gain = 1e-4;  // A rate that the times say nothing about stays as it is.
  const std::vector<NamedRate> rates = named_rates(hardware.rates);
  double best = score_of(races, hardware).error;
  const auto improves = [&](double& rate, double factor) {
    const double before = std::exchange(rate, rate * factor), error = score_of(races, hardware).error;
    if (error < best * (1 - least_gain)) {
      best = error;
      return true;
    }
    rate = before;
    return false;
  };
  for (const double factor : {1.3, 1.1, 1.03, 1.01}) {
    for (bool has_moved = true; std::exchange(has_moved, false);) {
      for (const NamedRate& rate : rates)
        has_moved |= improves(*rate.value, factor) || improves(*rate.value, 1 / factor);
    }
  }
}

}  // namespace

int main() try {
  Hardware hardware;
  read_line(hardware);
  std::vector<Race> races;
  for (TimedProduct timed; read_line(timed); races.back().push_back(timed)) {
    if (races.empty() || races.back().front().of != timed.of) races.emplace_back();
  }
  require(!races.empty() && std::cin.eof(), "the input is not what time_configs writes");

  const auto report = [&](const char* when) {
    const Score score = score_of(races, hardware);
    std::cout << when << ": error " << std::sqrt(score.error) << ", regret " << score.regret << '\n';
  };
  report("before");
  fit(races, hardware);
  report("after");
  std::cout.precision(3);
  for (const auto& [name, value] : named_rates(hardware.rates)) std::cout << name << " = " << *value << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
