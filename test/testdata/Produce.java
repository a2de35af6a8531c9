import java.util.Map;
import java.util.Random;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.serialization.ByteArraySerializer;

/** Writes 400 committed and 400 aborted records with each codec. Arguments: a broker and a topic. */
public class Produce {
    public static void main(String[] args) {
        byte[] noise = new byte[150_000];
        new Random(1).nextBytes(noise);
        byte[][] fields = {null, {}, "x".getBytes(), "compressible ".repeat(200).getBytes()};
        for (String codec : new String[] {"none", "gzip", "snappy", "lz4", "zstd"}) {
            Map<String, Object> config = Map.of("bootstrap.servers", args[0], "compression.type", codec,
                "transactional.id", args[1] + codec, "batch.size", 300_000, "linger.ms", 50);
            try (var producer = new KafkaProducer<>(config, new ByteArraySerializer(), new ByteArraySerializer())) {
                producer.initTransactions();
                for (boolean commit : new boolean[] {false, true}) {
                    producer.beginTransaction();
                    for (int i = 0; i < 400; i++) {
                        var record = new ProducerRecord<>(args[1], fields[i % 4], i == 70 ? noise : fields[i / 4 % 4]);
                        for (int h = 0; h < i % 5; h++) {
                            record.headers().add("h".repeat(h), fields[(h + i) % 3]);
                        }
                        producer.send(record);
                    }
                    producer.flush();
                    if (commit) {
                        producer.commitTransaction();
                    } else {
                        producer.abortTransaction();
                    }
                }
            }
        }
    }
}
