// mpirun -n RANKS compare-all-reduce-mpi in-place|two-buffers SECONDS warm CASE...

#include <mpi.h>
#include <unistd.h>

#include <iostream>

#include "all_reduce.h"

int main(int argc, char** argv) try {
  const compare::Plan plan = compare::parse_plan({argv + 1, argv + argc});
  alarm(compare::all_reduce_patience_seconds + static_cast<unsigned>(20 * plan.seconds));
  int rank = 0;
  MPI_Init(nullptr, nullptr);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  compare::pin_rank(rank, static_cast<int>(plan.cases.at(0).senders));
  const bool in_place = plan.setting == "in-place";
  const std::string version = std::to_string(OMPI_MAJOR_VERSION) + "." +
                              std::to_string(OMPI_MINOR_VERSION) + "." +
                              std::to_string(OMPI_RELEASE_VERSION);
  compare::measure_all_reduce(
      plan, rank, version, [&](std::span<float> data, std::span<float> spare) {
        const std::span<float> result = in_place ? data : spare;
        MPI_Allreduce(in_place ? MPI_IN_PLACE : data.data(), result.data(),
                      static_cast<int>(data.size()), MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
        return result;
      });
  MPI_Finalize();
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
