import io.confluent.parallelconsumer.PCRetriableException;
import io.confluent.parallelconsumer.ParallelConsumerOptions;
import io.confluent.parallelconsumer.ParallelStreamProcessor;
import java.time.Duration;
import java.util.ArrayList;
import java.util.BitSet;
import java.util.List;
import java.util.Map;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.atomic.AtomicLong;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.common.serialization.ByteArrayDeserializer;
import org.apache.kafka.common.serialization.StringDeserializer;

/**
 * Confluent's Parallel Consumer in batch mode, with the sink of sink.go.
 * Arguments: broker, topic, group, ordering, processors, chunk size, sink ms, straggler ms or 0, duration ms,
 * and what partition 0 does: none, fails or hangs.
 */
public class Peer {
    public static void main(String[] args) throws Exception {
        int processors = Integer.parseInt(args[4]), chunk = Integer.parseInt(args[5]);
        long sink = Long.parseLong(args[6]), straggle = Long.parseLong(args[7]), epoch = System.nanoTime();
        var consumer = new KafkaConsumer<>(Map.<String, Object>of("bootstrap.servers", args[0], "group.id", args[2],
            "auto.offset.reset", "earliest", "enable.auto.commit", false, "max.poll.records", args[3].equals("KEY") ? 10_000 : 2_000,
            "max.partition.fetch.bytes", 10 << 20), new StringDeserializer(), new ByteArrayDeserializer());
        var processor = ParallelStreamProcessor.createEosStreamProcessor(ParallelConsumerOptions.<String, byte[]>builder()
            .consumer(consumer).ordering(ParallelConsumerOptions.ProcessingOrder.valueOf(args[3]))
            // In KEY order its offset map outgrows the metadata limit, and it waits for the next commit.
            .commitInterval(Duration.ofMillis(args[3].equals("KEY") ? 200 : 5000))
            .maxConcurrency(processors).batchSize(chunk).build());
        var stuck = args[9];
        var begun = new AtomicLong();
        var first = new CountDownLatch(1);
        var seen = new BitSet();
        var calls = new ArrayList<String>();
        processor.subscribe(List.of(args[1]));
        processor.poll(batch -> {
            long start = System.nanoTime(), n = begun.incrementAndGet();
            first.countDown();
            boolean refused = !stuck.equals("none") && batch.stream().anyMatch(record -> record.partition() == 0);
            try {
                Thread.sleep(refused && stuck.equals("hangs") ? 1000 : straggle > 0 && (n / 100 * 0x9e3779b97f4a7c15L >>> 33) % 100 == n % 100 ? straggle : sink);
            } catch (InterruptedException e) {
                throw new IllegalStateException(e);
            }
            if (refused) {
                throw new PCRetriableException("partition 0 is stuck"); // which is retried after 1 s, and not logged
            }
            synchronized (seen) {
                batch.forEach(record -> seen.set((int) record.offset()));
                calls.add("{\"Start\":" + (start - epoch) / 1e9 + ",\"End\":" + (System.nanoTime() - epoch) / 1e9 + ",\"Messages\":" + batch.size() + "}");
            }
        });
        first.await();
        Thread.sleep(Long.parseLong(args[8]));
        if (!stuck.equals("none")) {
            Thread.sleep(10_000); // to end the topic, and commit
        }
        int end;
        synchronized (seen) {
            end = stuck.equals("none") ? seen.length() : 0; // the marks are those of one partition
        }
        for (int waited = 0; ; waited++) {
            Thread.sleep(2 * sink + straggle);
            synchronized (seen) {
                int missing = end - seen.get(0, end).cardinality();
                if (missing == 0 || waited > 200) {
                    System.out.println("{\"Missing\":" + missing + ",\"Calls\":" + calls + "}");
                    System.out.flush();
                    Runtime.getRuntime().halt(0);
                }
            }
        }
    }
}
