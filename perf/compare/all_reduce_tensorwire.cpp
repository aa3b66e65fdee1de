// compare-all-reduce-tensorwire default SECONDS warm CASE...

#include <unistd.h>

#include <iostream>

#include "all_reduce.h"
#include "perf/ranks.h"

int main(int argc, char** argv) try {
  const compare::Plan plan = compare::parse_plan({argv + 1, argv + argc});
  alarm(compare::all_reduce_patience_seconds + static_cast<unsigned>(20 * plan.seconds));
  const auto run = [&](const tensorwire::GroupOptions& options) {
    compare::pin_rank(options.rank, options.size);
    tensorwire::Context context;
    const tensorwire::Result<tensorwire::Group> joined = tensorwire::Group::join(context, options);
    compare::require(joined.ok(), joined.status().message());
    const tensorwire::Group& group = *joined;
    compare::measure_all_reduce(
        plan, options.rank, "", [&](std::span<float> data, std::span<float>) {
          if (const tensorwire::Status status =
                  group.all_reduce({data.data(), data.size_bytes()}, tensorwire::dtypes::float32,
                                   tensorwire::ReduceOp::sum);
              !status) {
            throw std::runtime_error(status.message());
          }
          return data;
        });
  };
  tensorwire::perf::ForkedRanks others(static_cast<int>(plan.cases.at(0).senders), run);
  run(others.options());
  others.finish();
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
