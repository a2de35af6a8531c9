package record

import (
	"bytes"
	"encoding/binary"
	"math/rand/v2"
	"testing"

	"github.com/pierrec/lz4/v4"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"
)

func TestLZ4FramesOfAnySettingsComeBack(t *testing.T) {
	noise := make([]byte, 400_000)
	_, _ = rand.NewChaCha8([32]byte{}).Read(noise)
	rapid.Check(t, func(t *rapid.T) {
		var frames bytes.Buffer
		want := []byte("already there")
		for range rapid.IntRange(1, 2).Draw(t, "frames") {
			period := rapid.SampledFrom([]int{1, 1000, len(noise)}).Draw(t, "period") // the last does not compress
			content := bytes.Repeat(noise[:period], len(noise)/period)[:rapid.IntRange(1, len(noise)).Draw(t, "size")]
			w := lz4.NewWriter(&frames)
			require.NoError(t, w.Apply(
				lz4.BlockSizeOption(rapid.SampledFrom([]lz4.BlockSize{lz4.Block64Kb, lz4.Block4Mb}).Draw(t, "block")),
				lz4.BlockChecksumOption(rapid.Bool().Draw(t, "block checksum")),
				lz4.ChecksumOption(rapid.Bool().Draw(t, "checksum")),
				lz4.SizeOption(uint64(len(content)*rapid.IntRange(0, 1).Draw(t, "says its size"))),
			))
			_, _ = w.Write(content)
			require.NoError(t, w.Close())
			want = append(want, content...)
		}
		got, err := expandLZ4([]byte("already there"), frames.Bytes(), len(want))
		require.NoError(t, err)
		require.True(t, bytes.Equal(want, got))

		_, err = expandLZ4([]byte("already there"), frames.Bytes(), len(want)-1)
		require.ErrorIs(t, err, errOverLimit)
		_, err = expandLZ4(nil, frames.Bytes()[:frames.Len()-5], len(want))
		require.Error(t, err, "cut short")
	})
}

func TestALinkedLZ4BlockCopiesFromTheOneBefore(t *testing.T) {
	frame := []byte{0x04, 0x22, 0x4d, 0x18, 0x40, 0x40, 0xc0}
	frame = append(binary.LittleEndian.AppendUint32(frame, lz4Stored|4), "abcd"...)
	frame = append(binary.LittleEndian.AppendUint32(frame, 9), "\x00\x04\x00\x50efghi"...) // four bytes from four back, then five literals
	frame = binary.LittleEndian.AppendUint32(frame, 0)
	got, err := expandLZ4(nil, frame, 100)
	require.NoError(t, err)
	require.Equal(t, "abcdabcdefghi", string(got))
}
