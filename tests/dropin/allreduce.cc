// gloo's ring allreduce over its ibverbs transport. Usage: allreduce RANK RANKS FOLDER
#include <gloo/allreduce_ring.h>
#include <gloo/rendezvous/context.h>
#include <gloo/rendezvous/file_store.h>
#include <gloo/transport/ibverbs/device.h>

#include <iostream>

int main(int, char **arguments)
{
    const int rank = std::stoi(arguments[1]), ranks = std::stoi(arguments[2]), count = 1000000;
    auto device = gloo::transport::ibverbs::CreateDevice({"", 1, 0});
    auto context = std::make_shared<gloo::rendezvous::Context>(rank, ranks);
    gloo::rendezvous::FileStore store(arguments[3]);
    context->connectFullMesh(store, device);

    std::vector<int> numbers(count);
    for (int i = 0; i < count; i++)
        numbers[i] = i * (rank + 1);
    gloo::AllreduceRing<int> allreduce(context, {numbers.data()}, count);
    allreduce.run();
    for (int i = 0; i < count; i++)
        if (numbers[i] != i * ranks * (ranks + 1) / 2)
            return 1;
    std::cout << "the sum is right\n";
}
