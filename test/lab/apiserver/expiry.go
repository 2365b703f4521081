package apiserver

import (
	"crypto/ecdsa"
	"crypto/rand"
	"crypto/sha256"
	"encoding/base64"
	"encoding/json"
	"errors"
	"strings"
	"time"

	"k8s.io/client-go/util/keyutil"
)

// Expiring returns a token from [Server.Token] signed again, with the lab's key,
// to end at the given time. The API itself issues none for under ten minutes.
func (s *Server) Expiring(token string, end time.Time) (string, error) {
	key, err := keyutil.PrivateKeyFromFile(s.path("tokens.key"))
	if err != nil {
		return "", err
	}
	signer, isECDSA := key.(*ecdsa.PrivateKey)
	parts, encoding := strings.Split(token, "."), base64.RawURLEncoding
	if !isECDSA || len(parts) != 3 {
		return "", errors.New("that is not a token of this server's")
	}
	var claims map[string]json.RawMessage
	payload, err := encoding.DecodeString(parts[1])
	if err := errors.Join(err, json.Unmarshal(payload, &claims)); err != nil {
		return "", err
	}
	for claim, at := range map[string]time.Time{"exp": end, "iat": end.Add(-time.Hour), "nbf": end.Add(-time.Hour)} {
		claims[claim], _ = json.Marshal(at.Unix())
	}
	if payload, err = json.Marshal(claims); err != nil {
		return "", err
	}
	signed := parts[0] + "." + encoding.EncodeToString(payload)
	digest := sha256.Sum256([]byte(signed))
	r, t, err := ecdsa.Sign(rand.Reader, signer, digest[:])
	if err != nil {
		return "", err
	}
	return signed + "." + encoding.EncodeToString(append(r.FillBytes(make([]byte, 32)), t.FillBytes(make([]byte, 32))...)), nil
}
