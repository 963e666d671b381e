#include <cmath>

#include "core/error.hpp"
#include "cuda/structured/dispatch/family.hpp"

namespace spmul::cuda {
namespace {

constexpr std::array families{&narrow_family, &wide_family, &ping_pong_family, &mma_family, &fp32_family};

const KernelFamily* family_of(const Config& config) {
  const auto* found = std::ranges::find(families, config.family, &KernelFamily::id);
  return found != families.end() ? *found : nullptr;
}

}  // namespace

std::vector<Choice> rank_choices(const Problem& problem) {
  std::vector<Choice> choices;
  for (const KernelFamily* family : families) {
    const bool is_allowed = problem.asked == Kernel::automatic || problem.asked == family->option;
    if (family->is_fallback ? !choices.empty() : !is_allowed) continue;
    for (const Config& config : family->candidates(problem)) {
      if (family->can_run(config, problem)) choices.push_back(family->estimate(config, problem));
    }
  }
  std::ranges::stable_sort(choices, {}, &Choice::microseconds);
  return choices;
}

std::optional<Choice> choice_of(const Config& config, const Problem& problem) {
  const KernelFamily* family = family_of(config);
  if (family == nullptr || !family->can_run(config, problem)) return std::nullopt;
  return family->estimate(config, problem);
}

void launch_product(Queue queue, const Product& product, const Choice& choice) {
  family_of(choice.config)->launch(queue, product, choice);
}

std::string describe(const Config& config) {
  std::string text = concat(family_of(config)->name, ", tiles of ", config.tile_features, " features x ",
                            config.tile_tokens, " tokens");
  if (config.stages > 0) text += concat(", ", config.stages, " stages");
  if (config.split > 1) text += concat(", k split ", config.split, " ways");
  if (config.cluster_features * config.cluster_tokens > 1) {
    text += concat(", clusters of ", config.cluster_features, " x ", config.cluster_tokens, " tiles");
  }
  return text;
}

std::string reason_for(const Choice& choice) {
  const KernelFamily& family = *family_of(choice.config);
  if (family.option != Kernel::automatic && family.option == choice.problem.asked) return "it was asked for";
  if (family.is_fallback) return family.reason(choice.problem);
  return concat("it has the lowest estimate, ", std::lround(choice.microseconds), " us on ",
                choice.problem.hardware->name);
}

}  // namespace spmul::cuda
