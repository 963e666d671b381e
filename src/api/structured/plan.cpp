// Plans: which release and card they belong to, and their JSON form.
#include "api/structured/plan.hpp"

#include <array>
#include <charconv>
#include <map>
#include <string_view>

#include "api/boundary.hpp"
#include "api/operand.hpp"

namespace spmul::api {
namespace {

static_assert(sizeof(PlanFields) <= sizeof(spmul_plan) && std::is_trivially_copyable_v<PlanFields>);

/// The FNV-1a hash, with its standard offset and prime. 31 bits of it are kept, so that it is a positive int32.
std::int32_t hash_of(std::string_view name) {
  std::uint32_t hash = 2166136261;
  for (const unsigned char letter : name) hash = (hash ^ letter) * 16777619;
  return static_cast<std::int32_t>(hash >> 1);
}

/// Calls visit(key, field) for each field but the release.
template <class Visit>
void for_each_setting(PlanFields& fields, Visit visit) {
  auto family = static_cast<std::int32_t>(fields.config.family);
  visit("card_name_hash", fields.card_name_hash);
  visit("multiprocessors", fields.multiprocessors);
  visit("family", family);
  visit("tile_features", fields.config.tile_features);
  visit("tile_tokens", fields.config.tile_tokens);
  visit("split", fields.config.split);
  visit("stages", fields.config.stages);
  visit("cluster_features", fields.config.cluster_features);
  visit("cluster_tokens", fields.config.cluster_tokens);
  fields.config.family = static_cast<Family>(family);
}

/// Reads a JSON object whose values are all integers, which is what a plan is in every release.
class FlatJson {
 public:
  explicit FlatJson(std::string_view text) : text_(text) {
    expect('{');
    do {
      const std::string_view key = read_key();
      expect(':');
      require(fields_.emplace(key, read_integer()).second, "the plan has the field '", key, "' twice");
    } while (accept(','));
    expect('}');
    skip_space();
    if (at_ != text_.size()) fail_expecting("its end");
  }

  [[nodiscard]] std::int32_t field(std::string_view key) const {
    const auto found = fields_.find(key);
    require(found != fields_.end(), "the plan has no field '", key, "'");
    return found->second;
  }

 private:
  template <class What>
  [[noreturn]] void fail_expecting(What what) const {
    fail(Status::argument, "the text is not a plan: expected ", what, " at character ", at_);
  }

  void skip_space() { at_ = std::min(text_.find_first_not_of(" \t\r\n", at_), text_.size()); }

  bool accept(char symbol) {
    skip_space();
    if (at_ == text_.size() || text_[at_] != symbol) return false;
    ++at_;
    return true;
  }

  void expect(char symbol) {
    if (!accept(symbol)) fail_expecting(symbol);
  }

  std::string_view read_key() {
    expect('"');
    const std::size_t start = at_;
    at_ = std::min(text_.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789_", at_), text_.size());
    const std::string_view key = text_.substr(start, at_ - start);
    expect('"');
    return key;
  }

  std::int32_t read_integer() {
    skip_space();
    std::int32_t value = 0;
    const auto [end, error] = std::from_chars(text_.data() + at_, text_.data() + text_.size(), value);
    if (error != std::errc{}) fail_expecting("a 32-bit integer");
    at_ = end - text_.data();
    return value;
  }

  std::string_view text_;
  std::size_t at_ = 0;
  std::map<std::string_view, std::int32_t> fields_;
};

std::string release_name(std::int32_t release) {
  return concat(release / 10000, '.', release / 100 % 100, '.', release % 100);
}

}  // namespace

PlanFields PlanFields::of(const Config& config, Device device) {
  if (device.kind == SPMUL_CPU) return {spmul_version(), 0, 0, config};
  const cuda::Card& card = cuda::card(device.index);
  return {spmul_version(), hash_of(card.name), card.multiprocessors, config};
}

PlanFields PlanFields::from(const spmul_plan& plan) {
  PlanFields fields;
  std::memcpy(static_cast<void*>(&fields), &plan, sizeof(fields));
  return fields;
}

spmul_plan PlanFields::plan() const {
  spmul_plan plan{};
  std::memcpy(&plan, this, sizeof(*this));
  return plan;
}

std::string PlanFields::mismatch(Device device) const {
  const PlanFields here = of(config, device);
  if (release != here.release) {
    return concat("the plan was made by spmul ", release_name(release), ", but this is ", release_name(here.release));
  }
  if (card_name_hash != here.card_name_hash || multiprocessors != here.multiprocessors) {
    return concat("the plan was made for another model of device than ", device);
  }
  return {};
}

}  // namespace spmul::api

using namespace spmul;
using namespace spmul::api;

spmul_status spmul_check_plan(const spmul_plan* plan, spmul_device device) {
  return guarded(__func__, [&] {
    const std::string mismatch = PlanFields::from(required(plan, "plan")).mismatch(check_device(device, "device"));
    require(mismatch.empty(), mismatch);
  });
}

spmul_status spmul_plan_to_json(const spmul_plan* plan, char json[SPMUL_PLAN_JSON_BYTES]) {
  return guarded(__func__, [&] {
    PlanFields fields = PlanFields::from(required(plan, "plan"));
    std::string text = concat("{\"spmul_release\": ", fields.release);
    for_each_setting(fields, [&](const char* key, std::int32_t value) { text += concat(", \"", key, "\": ", value); });
    write_text(text + "}", json, SPMUL_PLAN_JSON_BYTES);
  });
}

spmul_status spmul_plan_from_json(const char* json, spmul_plan* plan) {
  return guarded(__func__, [&] {
    const FlatJson object(&required(json, "json"));
    PlanFields fields;
    fields.release = object.field("spmul_release");
    // An unknown release may have other settings. Its plan opens all the same, and falls back to the default when used.
    constexpr std::int32_t first_release = 100;
    if (fields.release >= first_release && fields.release <= spmul_version()) {
      for_each_setting(fields, [&](const char* key, std::int32_t& value) { value = object.field(key); });
    }
    required(plan, "plan") = fields.plan();
  });
}
